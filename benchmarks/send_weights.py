"""Times an update that another process broadcasts over Gloo, beside the bare broadcast.

    python -m benchmarks.send_weights [MODEL] [--rounds N]

The bare receiver takes each tensor straight into memory that it has already used, and checks
nothing. An update is timed from the pause until generation continues, so it includes verification.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from functools import partial

import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks.checkpoints import model_folder
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from tests.support.ports import reserve_port
from tests.support.sender import Sender

BUCKET_BYTES = 512 << 20  # slime's default


def load_tensors(folder):
    files = map(load_file, sorted(folder.glob("*.safetensors")))
    return {name: tensor.clone() for tensors in files for name, tensor in tensors.items()}


def join_bare_group(port, rank):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


def broadcast(tensors):
    for tensor in tensors.values():
        dist.broadcast(tensor, 0)
    dist.barrier()


def receive_for_ever(folder, port):
    tensors = load_tensors(folder)
    join_bare_group(port, 1)
    while True:
        broadcast(tensors)


def update(server, sender, calls):
    server.until_ok("/pause_generation", {"mode": "wait"})
    for tensors in calls:
        sender.send(tensors)
    server.until_ok("/continue_generation", {"model": None})


def buckets(tensors):
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors.values())
    numbers = {name: end // BUCKET_BYTES for name, end in zip(tensors, ends, strict=True)}
    groups = itertools.groupby(tensors, numbers.get)
    return [{name: tensors[name] for name in names} for _, names in groups]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="qwen3-1.7b")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    folder, port = model_folder(args.model), reserve_port()
    context = multiprocessing.get_context("spawn")
    (receiver := context.Process(target=receive_for_ever, args=(folder, port), daemon=True)).start()
    tensors = load_tensors(folder)
    join_bare_group(port, 0)
    flags = "--enable-admin-routes", "--max-total-tokens", 1024
    with Process([*LAUNCH_SERVER, folder, *flags]) as server:
        server.wait_settled()
        sender = Sender(server.until_ok)
        cases = {
            "bare broadcast": partial(broadcast, tensors),
            "update in 512 MiB calls": partial(update, server, sender, buckets(tensors)),
            "update in one call": partial(update, server, sender, [tensors]),
        }
        for run in cases.values():  # The first update also faults in the memory that receives it.
            run()
        seconds = {name: [] for name in cases}
        for name in latin_square(cases, args.rounds):
            began = time.perf_counter()
            cases[name]()
            seconds[name].append(time.perf_counter() - began)
        print(machine())
        rows = [
            [
                name,
                f"{statistics.median(times):.2f} s",
                f"{ratio(times, seconds['bare broadcast']):.2f}",
            ]
            for name, times in seconds.items()
        ]
        print_table([args.model, "Time", "Over the bare broadcast"], rows)
    receiver.kill()


if __name__ == "__main__":
    main()

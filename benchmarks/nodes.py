"""Exec to first token with the weights evicted: two nodes against two ranks on one, interleaved.

Both nodes run on this machine and meet on loopback, so each side has the same cores and disk. The
nodes start together. What is measured is their cost at the start, and not a network's.
"""

import argparse
import statistics
from contextlib import ExitStack

from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table
from benchmarks.page_cache import evict
from benchmarks.quantized import model_folder
from launcher.boot import rank_environment
from server.platforms import choose_platform
from tests.support.ports import reserve_port

TARGET = 1.2
NNODES = {"two ranks on one node": 1, "two nodes": 2}


def run_once(folder, nnodes):
    """The seconds to the first token, and whether the weights had left the page cache."""
    command = [*LAUNCH_SERVER, folder, "--device", "cpu", "--tp-size", 2]
    if nnodes > 1:
        command += ["--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{reserve_port()}"]
    # Each node would otherwise take every core for its one rank.
    threads = rank_environment(choose_platform("cpu"), 2, is_alone=True)["OMP_NUM_THREADS"]
    was_evicted = evict(list(folder.glob("*.safetensors")))
    with ExitStack() as stack:
        leader, *_ = [
            stack.enter_context(
                Process([*command, "--node-rank", rank], env={"OMP_NUM_THREADS": threads})
            )
            for rank in range(nnodes)
        ]
        leader.wait_port()
        body = {"prompt": "a", "max_tokens": 1, "temperature": 0}
        assert leader.until_ok("/v1/completions", body)["usage"]["completion_tokens"] == 1
        return leader.elapsed(), was_evicted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["qwen3-1.7b"], help="two must divide the heads"
    )
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    print(machine())
    for model in args.models:
        folder, runs = model_folder(model), {name: [] for name in NNODES}
        run_once(folder, 2)  # brings the program's own files into their caches
        for name in latin_square(NNODES, args.rounds):
            runs[name].append(run_once(folder, NNODES[name]))
        rows, medians = [], []
        for name, each in runs.items():
            seconds, were_evicted = zip(*each, strict=True)
            medians.append(statistics.median(seconds))
            label = name + ("" if all(were_evicted) else " (weights stayed cached)")
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            rows.append([label, f"{medians[-1]:.2f} s", spread, f"{medians[-1] / medians[0]:.2f}"])
        print()
        print_table([model, "first token", "range", f"ratio (at most {TARGET})"], rows)


if __name__ == "__main__":
    main()

"""What LoRA adapters cost: a batch that mixes them, against the same batch with none."""

import argparse
import json
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.checkpoints import model_folder
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from launcher import Settings
from launcher.checkpoint.resolve import resolve
from launcher.wiring import checkpoint_options
from server.layers.lora.targets import ON_REQUEST, find_targets

ADMIN = {"Authorization": "Bearer benchmark"}


def save_adapter(folder, spec, rank, seed, deviation=0.01):
    """As PEFT saves one for `all-linear`: on every linear layer but the head."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    modules = (module for fused in find_targets(spec).values() for module in fused)
    for module in (module for module in modules if module.kind not in ON_REQUEST):
        if module.kind != "lm_head":
            height, width = module.shape
            for matrix, shape in {"A": (rank, width), "B": (height, rank)}.items():
                name = f"base_model.model.model.{module.name}.lora_{matrix}.weight"
                tensors[name] = deviation * torch.randn(shape, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def tokens_per_second(server, adapters, rng, rows, prompt, output):
    """Of the longer of the two. The rows take the adapters in turn."""
    body = {
        "input_ids": [[rng.randrange(300, 1000) for _ in range(prompt)] for _ in range(rows)],
        "sampling_params": {"temperature": 0, "max_new_tokens": output, "ignore_eos": True},
        "lora_path": [adapters[row % len(adapters)] for row in range(rows)],
    }
    began = time.perf_counter()
    server.until_ok("/generate", body)
    return rows * max(prompt, output) / (time.perf_counter() - began)


def load(server, folder):
    """Returns the seconds that it took."""
    began = time.perf_counter()
    server.until_ok(
        "/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}, ADMIN
    )
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=48, help="in each stream")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    folder, count = model_folder(args.model), args.adapters
    spec = resolve(checkpoint_options(Settings(model_path=folder))).weights.plan.spec()
    loads = {f"Decode, batch of {n}": (n, 1, args.tokens) for n in (1, count, 2 * count, 8 * count)}
    loads[f"Prefill, {count} prompts of 128"] = (count, 128, 1)
    slots = ["--enable-lora", "--max-loras-per-batch", count, "--max-lora-rank", args.rank]
    runs, rng = defaultdict(lambda: defaultdict(list)), random.Random(0)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names, servers = [f"adapter{seed}" for seed in range(count)], []
        for seed, name in enumerate(names):
            save_adapter(home / name, spec, args.rank, seed)
        for flags in ([], [*slots, "--admin-api-key", "benchmark"]):
            command = [*LAUNCH_SERVER, folder, "--max-total-tokens", 8192, *flags]
            servers.append(stack.enter_context(Process(command)))
            servers[-1].wait_settled()
        plain, slotted = servers
        load_seconds = statistics.median(load(slotted, home / name) for name in names)
        cases = {"none": (plain, [None]), "slots unused": (slotted, [None])}
        cases["adapters"] = slotted, names
        for case in cases.values():
            tokens_per_second(*case, rng, count, 1, 2)
        for title, sizes in loads.items():
            for name in latin_square(cases, args.rounds):
                runs[title][name].append(tokens_per_second(*cases[name], rng, *sizes))
    print(machine())
    others = list(cases)[1:]
    rows = [
        [
            title,
            *(f"{statistics.median(speeds[name]):.1f}" for name in cases),
            *(f"{ratio(speeds[name], speeds['none']):.2f}" for name in others),
        ]
        for title, speeds in runs.items()
    ]
    print_table([f"{args.model}, tokens/s", *cases, *(f"{n} over none" for n in others)], rows)
    print(f"{count} adapters of rank {args.rank}. Loading one takes {1e3 * load_seconds:.0f} ms.")


if __name__ == "__main__":
    main()

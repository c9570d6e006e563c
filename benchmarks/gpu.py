"""Measures a GPU: the cold start beside `cuda_floor`, and decode beside a copy on the device."""

import argparse
import random
import shutil
import subprocess
import sys
import time

from benchmarks import startup
from benchmarks.checkpoints import HOME, model_folder
from benchmarks.harness import LAUNCH_SERVER, Process, print_table, ratio

# This runs in a child process, so that the benchmark holds no device memory while the servers run.
COPY_BANDWIDTH = """
import sys, time, torch
source = torch.ones(1 << 29, dtype=torch.uint8, device=sys.argv[1])
target = source.clone()
target[0].item()
began = time.perf_counter()
for _ in range(50):
    target.copy_(source)
target[0].item()
print(50 * 2 * source.nbytes / (time.perf_counter() - began))  # a copy reads and writes
"""
QWEN3 = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
# Rows, tokens in each prompt, and the sampling parameters that the family ships with.
LOADS = {
    "Qwen3's sampling": (32, 1024, QWEN3),
    "Qwen2.5's sampling": (128, 512, QWEN3 | {"top_p": 0.8, "repetition_penalty": 1.05}),
    "Llama 3's sampling": (32, 1024, {"temperature": 0.6, "top_p": 0.9}),
    "long context": (1, 16384, QWEN3),
}


def decode_rows(model, device, shrink):
    folder, draw = model_folder(model), random.Random(0)
    bandwidth = float(subprocess.check_output([sys.executable, "-c", COPY_BANDWIDTH, device]))
    with Process([*LAUNCH_SERVER, folder, "--device", device]) as server:
        server.wait_settled()
        config = server.until_ok("/model_info")["config"]

        def rates(batch, length, sampling):
            """Return the tokens per second of prefill, and of decode after a cached prompt."""
            batch, length, steps = (max(each // shrink, 1) for each in (batch, length, 256))
            prompts = [draw.choices(range(config["vocab_size"]), k=length) for _ in range(batch)]

            def seconds(tokens):
                options = sampling | {"max_new_tokens": tokens, "ignore_eos": True}
                began = time.perf_counter()
                server.until_ok("/generate", {"input_ids": prompts, "sampling_params": options})
                return time.perf_counter() - began

            prefill, cached, whole = seconds(1), seconds(1), seconds(1 + steps)
            return batch * length / prefill, batch * steps / (whole - cached)

        rates(1, 32, QWEN3)
        _, one = rates(1, 128, QWEN3)
        loads = {name: rates(*load) for name, load in LOADS.items()}
    # A step reads one row of an embedding that is not also the head.
    unread = 0 if config["tied_head"] else 2 * config["vocab_size"] * config["hidden_size"]
    read = sum(file.stat().st_size for file in folder.glob("*.safetensors")) - unread
    share = f"{one * read / bandwidth:.0%} of a copy's {bandwidth / 1e9:.0f} GB/s"
    rows = [[model, "decode, 1 x 128, Qwen3's sampling", f"{one:.0f} tokens/s", share]]
    for name, (batch, length, _) in LOADS.items():
        for stage, rate in zip(("prefill", "decode"), loads[name], strict=True):
            rows.append([model, f"{stage}, {batch} x {length}, {name}", f"{rate:.0f} tokens/s", ""])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["qwen3-8b"])
    parser.add_argument("--run", nargs="+", default=["overlap", "stream"], choices=startup.OURS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda", help="cpu rehearses, with a 16th of each load")
    args = parser.parse_args()
    for model in args.models:
        rows = []
        limit = "read" if args.device == "cpu" else "cuda-floor"
        start = startup.ColdStart(model, args.device)
        results = startup.measure(start, [limit, *args.run], args.rounds)
        for name, result in results.items():
            over = f"{ratio(result['rounds'], results[limit]['rounds']):.2f} times {limit}"
            cached = "" if result["evicted"] else ", weights cached"
            rows.append([model, f"start, {name}{cached}", f"{result['seconds']:.2f} s", over])
        rows += decode_rows(model, args.device, shrink=16 if args.device == "cpu" else 1)
        print_table(["model", "measure", "result", "ratio"], rows)
        if len(args.models) > 1:
            shutil.rmtree(HOME / model, ignore_errors=True)  # two large ones may not fit the disk


if __name__ == "__main__":
    main()

"""The GPU's figures in one table: start-up beside the floor, and decode beside a device copy."""

import argparse
import shutil
import subprocess
import sys
import time

from benchmarks import startup
from benchmarks.checkpoints import HOME, model_folder
from benchmarks.harness import LAUNCH_SERVER, Process, print_table

# In a process of its own, so that this one holds no device memory while the servers run.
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


def decode_rows(model, device):
    folder = model_folder(model)
    bandwidth = float(subprocess.check_output([sys.executable, "-c", COPY_BANDWIDTH, device]))
    with Process([*LAUNCH_SERVER, folder, "--device", device]) as server:
        server.wait_settled()
        config = server.until_ok("/model_info")["config"]

        def rate(batch, tokens):
            sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
            began = time.perf_counter()
            server.until_ok("/generate", {"input_ids": [[1]] * batch, "sampling_params": sampling})
            return batch * tokens / (time.perf_counter() - began)

        rate(1, 8)
        one, many = rate(1, 256), rate(32, 128)
    # A step reads one row of an embedding that is not also the head.
    unread = 0 if config["tied_head"] else 2 * config["vocab_size"] * config["hidden_size"]
    read = sum(file.stat().st_size for file in folder.glob("*.safetensors")) - unread
    share = f"{one * read / bandwidth:.0%} of a copy's {bandwidth / 1e9:.0f} GB/s"
    return [
        [model, "decode, batch 1", f"{one:.0f} tokens/s", share],
        [model, "decode, batch 32", f"{many:.0f} tokens/s", ""],
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["qwen3-8b"])
    parser.add_argument("--run", nargs="+", default=["overlap", "stream"], choices=startup.OURS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda", help="cpu rehearses this script")
    args = parser.parse_args()
    for model in args.models:
        rows = []
        results = startup.measure(model, ["floor", *args.run], args.rounds, args.device)
        for name, result in results.items():
            ratio = f"{result['seconds'] / results['floor']['seconds']:.2f} times the floor"
            cached = "" if result["evicted"] else ", weights cached"
            rows.append([model, f"start, {name}{cached}", f"{result['seconds']:.2f} s", ratio])
        print_table(["model", "measure", "median", "ratio"], rows + decode_rows(model, args.device))
        if len(args.models) > 1:
            shutil.rmtree(HOME / model, ignore_errors=True)  # two large ones may not fit the disk


if __name__ == "__main__":
    main()

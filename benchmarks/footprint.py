"""Measures the server's memory, its time to wake, and the commands that exit at once."""

import argparse
import statistics
import subprocess
import time

from benchmarks.harness import LAUNCH_SERVER, Process, machine, print_table
from benchmarks.page_cache import evict
from benchmarks.quantized import model_folder

TOKEN = {"text": "a", "sampling_params": {"max_new_tokens": 1}}
ADMIN = {"Authorization": "Bearer key"}
SMALLEST_POOL = ["--max-total-tokens", 64, "--context-length", 64]


def start_sleep_and_wake(folder, mode):
    """Return three times in seconds, and then three sizes of anonymous memory in MB."""
    files = list(folder.glob("*.safetensors"))
    evict(files)
    flags = [folder, "--startup-weight-load-mode", mode, "--admin-api-key", "key"]
    with Process([*LAUNCH_SERVER, *flags]) as server:
        server.wait_port()
        server.until_ok("/generate", TOKEN)
        cold, at_first_token = server.elapsed(), server.memory_bytes()
        server.wait_settled()
        settled_s, settled = server.elapsed(), server.memory_bytes()
        server.until_ok("/release_memory_occupation", {"tags": None}, ADMIN)
        asleep = server.memory_bytes()
        evict(files)
        began = server.elapsed()
        server.until_ok("/resume_memory_occupation", {"tags": None}, ADMIN)
        server.until_ok("/generate", TOKEN)
        wake = server.elapsed() - began
    return cold, settled_s, wake, at_first_token / 1e6, settled / 1e6, asleep / 1e6


def report_memory_over_weights(folder):
    """Print what all the server's processes hold beyond the weights, with almost no KV pool."""
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with Process([*LAUNCH_SERVER, folder, *SMALLEST_POOL]) as server:
        server.wait_settled()
        server.until_ok("/generate", TOKEN)
        total, in_files = server.memory_bytes("Pss"), server.memory_bytes("Pss_File")
    print(
        f"Before the KV pool: {weights / 1e6:.0f} MB of weights plus "
        f"{(total - weights) / 1e6:.0f} MB, of which {in_files / 1e6:.0f} MB is mapped from files."
    )


def seconds_to_exit(*flags):
    began = time.perf_counter()
    subprocess.run([*LAUNCH_SERVER, *flags], check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modes", nargs="+", default=["stream", "overlap"])
    args = parser.parse_args()
    folder = model_folder(args.model)
    print(machine())
    report_memory_over_weights(folder)
    rounds = [
        [start_sleep_and_wake(folder, mode) for mode in args.modes] for _ in range(args.rounds)
    ]
    rows = []
    for mode, runs in zip(args.modes, zip(*rounds, strict=True), strict=True):
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        rows.append(
            [mode, *(f"{x:.2f} s" for x in medians[:3]), *(f"{x:.0f} MB" for x in medians[3:])]
        )
    times, sizes = ["cold start", "detached by", "wake"], ["at first token", "detached", "asleep"]
    print_table([args.model, *times, *sizes], rows)
    for flags in (["--help"], ["--dry-run", folder]):
        print(f"{flags[0]}: {statistics.median(seconds_to_exit(*flags) for _ in range(9)):.2f} s")


if __name__ == "__main__":
    main()

"""Measures the CPU time that a GPU's host spends on a start and on a mixed step, with no GPU.

    python -m benchmarks.host_cost [CHECKOUT ...]

A real server starts on sparse files of Qwen3-30B-A3B's shape, and `stub_gpu` stands in for the
driver and for all bulk copying and arithmetic. So the figures leave out the time inside CUDA and
cuBLAS, and that of importing torch's CUDA libraries. Each start is that of a new pod: its cache
holds only what `--warm-cache --cuda-arch 90` has put there, if the checkout has those flags.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.checkpoints import generate
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio

ROOT = Path(__file__).parents[1]
STUB = ROOT / "benchmarks/stub_gpu"
QWEN3_30B_A3B = (2048, 48, 32, 4, 768, 151936, False, (128, 8))
DECODES, CHUNK, STEPS = 16, 128, 200  # a step runs the decodes and a chunk of one long prompt
FLAGS = [
    "--device",
    "cuda",
    "--max-total-tokens",
    "32768",
    "--chunked-prefill-size",
    str(CHUNK),
]


def cpu_seconds(process):
    """Return the CPU time of a process and of its descendants, with those that have ended."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


def fill_cache(checkout, model, cache):
    command = [*LAUNCH_SERVER, model, *FLAGS, "--cache-dir", cache]
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout)}}
    cache.mkdir()
    if b"--cuda-arch" in subprocess.check_output([*LAUNCH_SERVER, "--help"], **options):
        subprocess.run([*command, "--warm-cache", "--cuda-arch", "90"], check=True, **options)
    else:
        print(f"{checkout} has no --cuda-arch, so each of its starts compiles the kernels.")


def measure(checkout, model, cache, driver):
    """Return the CPU seconds of all processes until ready, and of the rank for a mixed step."""
    libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(driver)]))
    env = {"PYTHONPATH": f"{STUB}{os.pathsep}{checkout}", "LD_LIBRARY_PATH": libraries}
    env["OMP_NUM_THREADS"] = "1"  # A GPU's host runs no operator that would use more.
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(cache, copy, dirs_exist_ok=True)
        command = [*LAUNCH_SERVER, model, *FLAGS, "--cache-dir", copy]
        with Process(command, env=env, cwd=checkout) as server:
            front = psutil.Process(server.child.pid)
            server.wait_log("Ready")  # A probe would cost the server CPU time.
            start = cpu_seconds(front)
            server.wait_settled()
            (rank,) = (child for child in front.children() if "launcher.worker" in child.cmdline())
            run_mixed_steps(server, 4)
            before = cpu_seconds(rank)
            run_mixed_steps(server, STEPS)
            return start, (cpu_seconds(rank) - before) / STEPS


def run_mixed_steps(server, steps):
    prompts = [[1]] * DECODES + [random.choices(range(1000), k=steps * CHUNK - DECODES)]
    limits = [steps] * DECODES + [1]
    sampling = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in limits]
    replies = server.until_ok("/generate", {"input_ids": prompts, "sampling_params": sampling})
    assert [len(reply["output_ids"]) for reply in replies] == limits


def describe(values, scale):
    low, middle, high = (scale * pick(values) for pick in (min, statistics.median, max))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("others", nargs="*", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    checkouts = [ROOT, *(other.resolve() for other in args.others)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        generate(model := scratch / "model", *QWEN3_30B_A3B, is_sparse=True)
        build = ["cc", "-shared", "-fPIC", STUB / "driver.c", "-o", scratch / "libcuda.so.1"]
        subprocess.run(build, check=True)
        caches = {checkout: scratch / str(number) for number, checkout in enumerate(checkouts)}
        for checkout, cache in caches.items():
            fill_cache(checkout, model, cache)
            measure(checkout, model, cache, scratch)  # caches the bytecode and the files' pages
        runs = {checkout: [] for checkout in checkouts}
        for checkout in latin_square(checkouts, args.rounds):
            runs[checkout].append(measure(checkout, model, caches[checkout], scratch))
    print(machine())
    (our_starts, our_steps), rows = zip(*runs[ROOT], strict=True), []
    for checkout, results in runs.items():
        starts, steps = zip(*results, strict=True)
        rows.append([checkout, describe(starts, 1), f"{ratio(our_starts, starts):.2f}"])
        rows[-1] += [describe(steps, 1e3), f"{ratio(our_steps, steps):.2f}"]
    header = ["CPU time", "exec to ready, s", "ours over it", "mixed step, ms", "ours over it"]
    print_table(header, rows)


if __name__ == "__main__":
    main()

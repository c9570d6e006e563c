"""Checks and measures the CUDA platform, in independent steps.

It needs no network, and uses this Python's torch and Triton. Each step runs in its own process,
and a step that fails or runs out of time does not stop the next.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from benchmarks.gpu.environment import ROOT, python_without_unused_files, step_environment
from benchmarks.gpu.run import Run

# Each step's module and function. A step imports only its own.
STEPS = {
    "first": ("served", "check_first"),
    "tests": ("suite", "run_tests"),
    "models": ("served", "check_models"),
    "start": ("start", "time_starts"),
    "decode": ("decode", "time_decode"),
    "kernels": ("kernels", "time_kernels"),
    "sweep": ("kernels", "sweep_tiles"),
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"default: {' '.join(STEPS)}")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / ".tools/gpu-results",
        metavar="FOLDER",
        help="where to append to results.jsonl",
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="TEXT", help="run the cases with TEXT in the name"
    )
    parser.add_argument("--limit", type=float, default=280, metavar="SECONDS", help="for each step")
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny sizes on the simulated GPU"
    )
    parser.add_argument(
        "--as-image", action="store_true", help="hide the files that the CUDA image leaves out"
    )
    parser.add_argument(
        "--wheels",
        type=Path,
        default=ROOT / "wheels/gpu",
        metavar="FOLDER",
        help="packages to use beside the installed ones",
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)  # the step that this process runs
    args = parser.parse_args()
    if unknown := [step for step in args.steps if step not in STEPS]:
        parser.error(f"{unknown[0]} is not a step. The steps are {', '.join(STEPS)}.")
    args.results = args.results.resolve()
    return args


def run_here(run):
    module, function = STEPS[run.step]
    with run.attempt("step"):
        getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(run)


def run_in_child(run, python, environment, limit):
    command = [python, "-m", "benchmarks.gpu", "--child", run.step, "--results", run.folder]
    command += ["--only", *run.only] * bool(run.only) + ["--rehearse"] * run.rehearse
    command += ["--as-image"] * run.as_image
    began = time.perf_counter()
    child = subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True)
    try:
        status = child.wait(limit)
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        end_session(child.pid)
        child.wait()
    seconds = time.perf_counter() - began
    if status:
        run.fail("step", f"{status=} after {seconds:.0f} s")
    else:
        run.record("step", f"passed in {seconds:.0f} s", seconds=seconds)


def end_session(session):
    """Kill what is left of a step, including its servers, which have their own process groups."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)


def main():
    args = parse_arguments()
    args.results.mkdir(parents=True, exist_ok=True)
    options = args.results, args.only, args.rehearse, args.as_image
    if args.child:
        run_here(run := Run(args.child, *options))
        return run.failed
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step is ended too
    runs = [Run(step, *options) for step in args.steps or STEPS]
    environment = step_environment(args.wheels)
    with python_without_unused_files() if args.as_image else nullcontext(sys.executable) as python:
        for run in runs:
            run_in_child(run, python, environment, args.limit)
    if failed := [run.step for run in runs if run.failed]:
        return f"These steps failed: {', '.join(failed)}. See {args.results}/results.jsonl."
    return 0


if __name__ == "__main__":
    sys.exit(main())

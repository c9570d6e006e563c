"""Times the build of all the CPU kernels, as an install runs it, in a temporary folder."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import setup
from benchmarks.harness import machine

ROOT = Path(__file__).parents[1]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder]
        began = time.perf_counter()
        subprocess.run(
            [*command, "--build-temp", folder], cwd=ROOT, check=True, capture_output=True
        )
        seconds = time.perf_counter() - began
        built = len(list(Path(folder).rglob("*.so")))
    if built != len(setup.INSTRUCTION_SETS):
        sys.exit(f"Only {built} of {len(setup.INSTRUCTION_SETS)} libraries were built.")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(machine())
    print(f"{built} libraries: {seconds:.1f} s, or {usage.ru_utime + usage.ru_stime:.1f} s of CPU.")


if __name__ == "__main__":
    main()

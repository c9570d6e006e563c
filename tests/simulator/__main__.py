"""Runs a module on the simulated GPU: `python -m tests.simulator MODULE ARGUMENT...`."""

import runpy
import sys

from tests.simulator import Simulator

if __name__ == "__main__":
    del sys.argv[0]
    with Simulator(memory=1 << 30):
        runpy.run_module(sys.argv[0], run_name="__main__")

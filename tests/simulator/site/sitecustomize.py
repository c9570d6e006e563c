"""Gives each rank a simulated GPU, when this folder is on a server's PYTHONPATH."""

import os
import runpy
import sys
from pathlib import Path

if "FAULT_DIR" in os.environ:
    runpy.run_path(str(Path(__file__).parents[2] / "support/faults/sitecustomize.py"))
if "launcher.worker" in sys.orig_argv:
    from tests.simulator import Simulator

    simulator = Simulator(devices=2).__enter__()

"""A simulated GPU, on which the real `platforms/cuda` runs unchanged. See docs/internals/gpu.md.

    with Simulator() as gpu:  # or the `simulator` fixture
        loaded = engine.load(plan, **CUDA)
        with gpu.counting() as counts:
            ...
        assert (counts.uploads, counts.read_backs, len(counts.blocking)) == (1, 1, 1)

A server gets one in each rank from `ServerProcess(..., *FLAGS, env=environment())`.
"""

import os
from pathlib import Path

from tests.simulator.ordering import Fault
from tests.simulator.runtime import Simulator

__all__ = ["CUDA", "FLAGS", "Fault", "Simulator", "environment"]

CUDA = {
    "device": "cuda",
    "attention_backend": "triton",
    "max_total_tokens": 1024,
    "commit_threads": 2,
}
FLAGS = ["--device", "cuda", "--max-total-tokens", "1024", "--max-running-requests", "4"]


def environment(others=None):
    """Return the variables that simulate a GPU in each rank, added to `others`."""
    here = Path(__file__).parent
    path = [here / "site", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return (others or {}) | {"PYTHONPATH": os.pathsep.join(map(str, path))}

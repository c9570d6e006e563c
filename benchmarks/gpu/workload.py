"""The types in which the modules of `cases` describe what to time."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class Workload(NamedTuple):
    """One set of inputs, and the calls that are timed on it."""

    # By name, with ours first. Each takes no arguments, and is captured in a CUDA graph.
    calls: dict[str, Callable]
    nbytes: int  # the least that one call must read and write
    flops: int = 0


class Sweep(NamedTuple):
    """The values to try for one entry of a table of tile sizes.

    The kernel's module must read the entry whenever a workload is built or called. If our call
    returns a tensor, the sweep also compares each candidate's result with the current entry's.
    """

    table: dict  # its values are named tuples
    key: object
    grids: list[dict]  # each maps some of the entry's fields to values; every combination is tried
    shapes: list[dict]  # those that use this entry

    def candidates(self):
        """Return the current entry, and then every other that the grids describe."""
        current = self.table[self.key]
        others = (
            current._replace(**dict(zip(grid, values, strict=True)))
            for grid in self.grids
            for values in itertools.product(*grid.values())
        )
        return list(dict.fromkeys([current, *others]))


class Benchmark(NamedTuple):
    name: str
    build: Callable[..., Workload]  # takes a shape's items as keywords, and is called many times
    shapes: list[dict]
    small: dict  # the one shape of a rehearsal on the simulated GPU
    sweeps: Sequence[Sweep] = ()


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32).to("cuda")

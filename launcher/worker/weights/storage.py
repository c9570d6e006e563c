"""Allocates a rank's parameters before their values are read."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from launcher.worker.weights.commit import Transfer
from server.core.buffer import Buffer
from server.core.device import Device
from server.layers.parameters import MATRICES, Parameter


class Storage:
    """Each parameter is a stack of blocks of rows: one block, unless the parameter is mapped."""

    def __init__(
        self,
        layout: Sequence[Parameter],
        device: Device,
        mapped: Mapping[str, list[Buffer]],
        offloaded: frozenset[str],
    ) -> None:
        self.blocks: dict[str, list[Buffer]] = {}  # what commit writes
        self.resident: dict[str, list[Buffer]] = {}  # what the model reads
        self.offloaded: dict[str, Buffer] = {}
        self._first_rows: dict[str, list[int]] = {}  # of each block
        buffers: dict[tuple[object, ...], Buffer] = {}
        for parameter in layout:
            name, shape, dtype = parameter.name, parameter.shape, parameter.dtype
            on_host = name in offloaded
            blocks = mapped.get(name) or [device.placeholder(shape, dtype, on_host=on_host)]
            self.blocks[name] = self.resident[name] = blocks
            self._first_rows[name] = [0, *accumulate(block.shape[0] for block in blocks[:-1])]
            if on_host:  # offloaded layers share one set of device buffers
                role = (name.split(".", 2)[2], shape, dtype)
                if role not in buffers:
                    buffers[role] = device.placeholder(shape, dtype, on_host=False)
                self.offloaded[name], self.resident[name] = blocks[0], [buffers[role]]

    def target(self, transfer: Transfer) -> Buffer:
        first_rows = self._first_rows[transfer.parameter]
        index = bisect_right(first_rows, transfer.row) - 1
        row = transfer.row - first_rows[index]
        return self.blocks[transfer.parameter][index][row : row + transfer.height]


def choose_offloaded(layout: Sequence[Parameter], budget: int) -> frozenset[str]:
    """Choose the first layers' matrices to offload, up to `budget` bytes."""
    chosen = []
    for parameter in layout:
        if parameter.name.startswith("layers.") and parameter.kind in MATRICES:
            if (budget := budget - parameter.nbytes) < 0:
                break
            chosen.append(parameter.name)
    return frozenset(chosen)

"""Where a rank's parameters live, from before their values arrive."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from torch import Tensor

from launcher.worker.weights.commit import Transfer
from launcher.worker.weights.readers import torch_dtype
from server.core.device import Device
from server.layers.parameters import MATRICES, Parameter


class Storage:
    """Each parameter is a stack of blocks of rows: one block, unless its place is given."""

    def __init__(
        self,
        layout: Sequence[Parameter],
        device: Device,
        placed: Mapping[str, list[Tensor]],
        offloaded: frozenset[str],
    ) -> None:
        self.blocks: dict[str, list[Tensor]] = {}  # what commit writes
        self.resident: dict[str, list[Tensor]] = {}  # what the model reads
        self.offloaded: dict[str, Tensor] = {}
        self._tops: dict[str, list[int]] = {}  # each block's first row
        buffers: dict[tuple[object, ...], Tensor] = {}
        for parameter in layout:
            name, shape, dtype = parameter.name, parameter.shape, torch_dtype(parameter.dtype)
            on_host = name in offloaded
            blocks = placed.get(name) or [device.placeholder(shape, dtype, on_host=on_host)]
            self.blocks[name] = self.resident[name] = blocks
            self._tops[name] = [0, *accumulate(block.shape[0] for block in blocks[:-1])]
            if on_host:  # such layers take turns in one set of device buffers
                role = (name.split(".", 2)[2], shape, dtype)
                if role not in buffers:
                    buffers[role] = device.placeholder(shape, dtype, on_host=False)
                self.offloaded[name], self.resident[name] = blocks[0], [buffers[role]]

    def target(self, transfer: Transfer) -> Tensor:
        tops = self._tops[transfer.parameter]
        index = bisect_right(tops, transfer.row) - 1
        row = transfer.row - tops[index]
        return self.blocks[transfer.parameter][index].narrow(0, row, transfer.height)


def choose_offloaded(layout: Sequence[Parameter], budget: int) -> frozenset[str]:
    """The matrices of the first layers, up to `budget` bytes."""
    chosen = []
    for parameter in layout:
        if parameter.name.startswith("layers.") and parameter.kind in MATRICES:
            if (budget := budget - parameter.nbytes) < 0:
                break
            chosen.append(parameter.name)
    return frozenset(chosen)

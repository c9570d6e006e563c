"""Adapters through the kernels of `csrc/lora.c`."""

import torch
from torch import Tensor

from server.core.kernels import LoraWeights
from server.platforms.cpu.kernels import DTYPES
from server.platforms.cpu.stream import Stream


class NativeLora:
    def __init__(self, stream: Stream, slots: Tensor) -> None:
        rows, self._stream = len(slots), stream
        # The fields of `struct groups`.
        self._groups = slots, *(stream.empty(n, dtype=torch.int32) for n in (rows, rows + 2))
        stream.launch("group_rows", rows, *self._groups)

    def __call__(self, x: Tensor, y: Tensor, weights: LoraWeights) -> None:
        a, b, ranks, edges, _ = weights
        _, parts, max_rank, width = a.shape
        operands = y, y.shape[1], x, DTYPES[x.dtype], width, a, b, DTYPES[a.dtype], max_rank
        self._stream.launch(
            "add_lora", len(x), *self._groups, *operands, parts, edges, ranks, ranks.shape[1]
        )

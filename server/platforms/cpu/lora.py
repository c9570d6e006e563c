"""LoRA, implemented by `csrc/lora.c`."""

import torch
from torch import Tensor

from server.core.kernels import LoraWeights
from server.platforms.cpu.stream import DTYPES, Stream


class NativeLora:
    def __init__(self, stream: Stream, adapter_slots: Tensor) -> None:
        rows, self._stream = len(adapter_slots), stream
        scratch = (stream.empty(size, dtype=torch.int32) for size in (rows, rows + 2))
        self._groups = adapter_slots, *scratch  # struct groups
        stream.launch("group_rows", rows, *self._groups)

    def __call__(self, x: Tensor, y: Tensor, weights: LoraWeights) -> None:
        a, b, ranks, edges, _ = weights
        _, parts, max_rank, width = a.shape
        operands = y, y.shape[1], x, DTYPES[x.dtype], width, a, b, DTYPES[a.dtype], max_rank
        tables = edges, ranks, ranks.shape[1]
        self._stream.launch("add_lora", len(x), *self._groups, *operands, parts, *tables)

"""LoRA, implemented by `csrc/lora.c`."""

from server.core.buffer import Buffer
from server.core.kernels import LoraWeights
from server.platforms.cpu.buffer import dtype_code
from server.platforms.cpu.stream import Stream


class NativeLora:
    def __init__(self, stream: Stream, adapter_slots: Buffer) -> None:
        rows, self._stream = len(adapter_slots), stream
        scratch = (stream.empty(size, dtype="int32") for size in (rows, rows + 2))
        self._groups = adapter_slots, *scratch  # struct groups
        stream.launch("group_rows", rows, *self._groups)

    def __call__(self, x: Buffer, y: Buffer, weights: LoraWeights) -> None:
        a, b, ranks, edges, _ = weights
        _, parts, max_rank, width = a.shape
        operands = y, y.shape[1], x, dtype_code(x), width, a, b, dtype_code(a), max_rank
        tables = edges, ranks, ranks.shape[1]
        self._stream.launch("add_lora", len(x), *self._groups, *operands, parts, *tables)

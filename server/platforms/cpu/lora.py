"""`LoraKernels` for the CPU, and LoRA on routed experts, implemented by `csrc/lora.c`."""

from server.core.buffer import Buffer
from server.core.kernels import LoraWeights, SavedMatrices
from server.platforms.cpu.buffer import dtype_code
from server.platforms.cpu.stream import Argument, Stream


class NativeLora:
    def __init__(self, stream: Stream, adapter_slots: Buffer) -> None:
        rows, self._stream, self._adapter_slots = len(adapter_slots), stream, adapter_slots
        scratch = (stream.empty(size, dtype="int32") for size in (rows, rows + 2))
        self._groups = adapter_slots, *scratch  # struct groups
        stream.launch("group_rows", rows, *self._groups)

    def add(self, x: Buffer, y: Buffer, weights: LoraWeights) -> None:
        self._stream.launch("add_lora", len(x), *self._groups, *_operands(x, y, weights))

    def add_embedding(
        self, input_ids: Buffer, y: Buffer, weights: LoraWeights, vocab_start: int
    ) -> None:
        a, b, ranks, _, _ = weights
        _, _, max_rank, vocab_size = a.shape
        lookup = self._adapter_slots, input_ids, y, y.shape[1], vocab_start, vocab_size
        operands = dtype_code(a), a, b, max_rank, ranks, ranks.shape[1]
        self._stream.launch("add_embedding", len(y), *lookup, *operands)

    def replace_embedding(
        self, input_ids: Buffer, y: Buffer, saved: SavedMatrices, vocab_start: int
    ) -> None:
        _, vocab_size, width = saved.matrices.shape
        lookup = self._adapter_slots, input_ids, y, width, vocab_start, vocab_size
        self._stream.launch("replace_embedding", len(y), *lookup, dtype_code(saved[0]), *saved)

    def replace_logits(self, x: Buffer, y: Buffer, saved: SavedMatrices) -> None:
        heads, is_present = saved
        operands = y, y.shape[1], x, dtype_code(x), x.shape[1], heads, dtype_code(heads), is_present
        self._stream.launch("replace_logits", len(x), *self._groups, *operands)


class NativeExpertLora:
    """LoRA on the rows of one mixture layer, after they have been sorted by expert."""

    def __init__(
        self, stream: Stream, adapter_slots: Buffer, routing: tuple[Argument, ...], top_k: int
    ) -> None:
        self._stream, self._tokens = stream, len(adapter_slots)
        rows = self._tokens * top_k
        self._groups = [stream.empty(size, dtype="int32") for size in (rows, rows, rows + 2)]
        stream.launch("group_expert_rows", self._tokens, *routing, adapter_slots, *self._groups)

    def add(self, x: Buffer, y: Buffer, weights: LoraWeights) -> None:
        self._stream.launch("add_lora", self._tokens, *self._groups, *_operands(x, y, weights))


def _operands(x: Buffer, y: Buffer, weights: LoraWeights) -> tuple[Argument, ...]:
    """Return the fields of `struct add_lora` that follow its groups."""
    a, b, ranks, edges, _ = weights
    entries, parts, max_rank, width = a.shape
    matrices = y, y.shape[1], x, dtype_code(x), width, a, b, dtype_code(a), max_rank
    return *matrices, parts, edges, ranks, ranks.shape[1], entries // len(ranks)

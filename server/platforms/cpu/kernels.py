"""`Kernels` for the CPU, implemented by the C kernels in `csrc`.

Activations are float32. The only exception is a matmul's input, which is bfloat16 if the weights
are bfloat16 and the CPU has AVX512-BF16.
"""

from array import array
from typing import TYPE_CHECKING

from server.core.buffer import Buffer, dtype_name
from server.core.config import ExpertsConfig, VisionConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import (
    Blocks,
    HybridKernels,
    Kernels,
    LoraKernels,
    Norm,
    PagedAttention,
    Rope,
    RoutedExperts,
)
from server.core.protocol import Pixels
from server.platforms.cpu.buffer import HostBuffer, HostOps, dtype_code
from server.platforms.cpu.stream import Argument, Stream
from server.platforms.device import import_optional

if TYPE_CHECKING:
    from server.core.vision_kernels import ImageKernels

_MAX_BLOCKS = 4  # MAX_BLOCKS in matmul.h
_PANEL_MIN_ROWS = 16  # PANEL_MIN_ROWS in matmul.h
_TILE_ROWS = 12  # the largest TILE_ROWS in panels.c
_PARTIALS = 16384  # one per head and 256 tokens; a step that needs more merges its splits serially


class NativeKernels(Kernels):
    def __init__(self, stream: Stream, dtype: str, *, sdpa: bool = False) -> None:
        """`dtype` is the weights' dtype. `sdpa` selects torch's attention, which has no graphs."""
        self._stream, self._sdpa = stream, sdpa
        bf16_dot = dtype == "bfloat16" and stream.library.instruction_set == "avx512_bf16"
        self._matmul_dtype = "bfloat16" if bf16_dot else "float32"

    def embedding(self, input_ids: Buffer, table: Buffer, vocab_start: int) -> Buffer:
        rows, (height, width) = len(input_ids), table.shape
        out, shard = self._stream.empty(rows, width), (vocab_start, height)
        self._stream.launch("embedding", rows, out, input_ids, *_typed(table), width, *shard)
        return out

    def scatter_rows(self, table: Buffer, indices: Buffer, x: Buffer) -> None:
        self._stream.launch("scatter_rows", len(x), *_typed(table), indices, *_typed(x), x.shape[1])

    def add(self, target: Buffer, x: Buffer) -> None:
        self._stream.launch("add_rows", len(x), target, x[0], x.shape[1], x.stride()[0])

    def add_rms_norm(self, x: Buffer | None, residual: Buffer, norm: Norm) -> Buffer:
        rows, width = residual.shape
        out = self._stream.empty(rows, width, dtype=self._matmul_dtype)
        self._stream.launch("add_rms_norm", rows, *_typed(out), x, residual, width, *_norm(norm))
        return out

    def matmul(self, x: Buffer, blocks: Blocks, bias: Buffer | None) -> Buffer:
        rows, width = x.shape
        assert len(blocks) <= _MAX_BLOCKS and x.dtype in ("float32", self._matmul_dtype)
        stack: list[Argument] = [None] * (2 * _MAX_BLOCKS)
        height = 0
        for index, block in enumerate(blocks):
            stack[2 * index : 2 * index + 2] = block, block.shape[0]
            height += block.shape[0]
        out, dtype = self._stream.empty(rows, height), dtype_code(blocks[0])
        packed_x = self._empty_packed(x) if rows >= _PANEL_MIN_ROWS else None
        kernels = ("matmul",) if packed_x is None else ("pack_rows", "matmul")
        arguments = (out, *_typed(x), width, dtype, bias, *stack, packed_x)
        self._stream.launch_each(kernels, rows, *arguments)
        return out

    def _empty_packed(self, x: Buffer) -> Buffer:
        """Allocate room for x in whole tiles of whole vectors, at any instruction set."""
        rows, width = x.shape
        shape = rows + -rows % _TILE_ROWS, width + -width % 32
        return self._stream.empty(*shape, dtype=dtype_name(x))

    def silu_mul(self, gate_up: Buffer) -> Buffer:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = self._stream.empty(rows, width, dtype=self._matmul_dtype)
        self._stream.launch("silu_mul", rows, *_typed(out), gate_up, width, 1)
        return out

    def to_float32(self, x: Buffer) -> Buffer:
        """Cast at once. Only a model without a head needs a cast, and it has no graphs."""
        return x if x.dtype == "float32" else self._stream.empty(*x.shape).copy_(x)

    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention:
        if self._sdpa:
            sdpa: PagedAttention = import_optional("cpu_sdpa")(batch, rope, heads)
            return sdpa
        return NativeAttention(self._stream, batch, rope, heads, self._matmul_dtype)

    def experts(self, config: ExpertsConfig, gate_up: Blocks, down: Blocks) -> RoutedExperts:
        experts: RoutedExperts = import_optional("native_experts")(
            self._stream, config, gate_up, down
        )
        return experts

    def hybrid(self) -> HybridKernels:
        hybrid: HybridKernels = import_optional("native_hybrid")(self._stream, self._matmul_dtype)
        return hybrid

    def vision(
        self, config: VisionConfig, pixels: Pixels, position_table: Buffer
    ) -> "ImageKernels":
        image: ImageKernels = import_optional("native_vision")(
            self._stream, self._matmul_dtype, config, pixels, position_table
        )
        return image

    def lora(self, adapter_slots: Buffer) -> LoraKernels:
        lora: LoraKernels = import_optional("native_lora")(self._stream, adapter_slots)
        return lora

    def is_finite(self, matrix: Buffer) -> bool:
        """Multiply by zeros, which gives NaN for a bad weight. No other scan is as fast."""
        zeros = HostBuffer.empty((1, matrix.shape[1]), self._matmul_dtype).fill_(0)
        return HostOps().is_finite(self.matmul(zeros, [matrix], None))


class NativeAttention:
    """Within a page, the cache has the layout of `csrc/cache.h`, not that of the tensor's shape."""

    def __init__(
        self, stream: Stream, batch: ForwardBatch, rope: Rope, heads: int, dtype: str
    ) -> None:
        self._stream, self._batch, self._heads, self._dtype = stream, batch, heads, dtype
        rows, pairs = len(batch.input_ids), len(rope.frequencies)
        self._cos_sin = stream.empty(rows, 2 * pairs)
        positions = batch.positions_for_rope()
        axes = rope.axes if len(positions.shape) > 1 else None
        table = rope.frequencies, pairs, rope.scale, axes
        stream.launch("rope_table", rows, self._cos_sin, positions, *table)
        self._partials: Buffer | None = None
        self._seq_ids = None
        if batch.chunks:
            seq_ids = list(range(batch.num_decodes))
            for seq_id, chunk in enumerate(batch.chunks, batch.num_decodes):
                seq_ids += [seq_id] * chunk.num_tokens
            self._seq_ids = HostBuffer.from_array(array("i", seq_ids))

    def __call__(
        self, qkv: Buffer, cache: Buffer, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Buffer:
        stream, batch, heads, rows = self._stream, self._batch, self._heads, qkv.shape[0]
        kv_heads, head_dim = cache.shape[1] // 2, cache.shape[2]
        paged, norms = (*_typed(cache), kv_heads, head_dim), (*_norm(q_norm), *_norm(k_norm))
        rope = self._cos_sin, self._cos_sin.shape[1] // 2
        stream.launch("rope_and_store", rows, qkv, *rope, batch.slot_mapping, heads, *paged, *norms)
        if self._partials is None:
            self._partials = stream.empty(_PARTIALS, head_dim + 2)
        out = stream.empty(rows, heads * head_dim, dtype=self._dtype)
        context = (batch.positions, self._seq_ids, batch.page_table, batch.page_table.shape[1])
        arguments = (*_typed(out), qkv, heads, *paged, *context, window, self._partials, _PARTIALS)
        stream.launch_each(("attention", "attention_merge"), rows, *arguments)
        return out


def _typed(buffer: Buffer) -> tuple[Buffer, int]:
    return buffer, dtype_code(buffer)


def _norm(norm: Norm | None) -> tuple[Argument, ...]:
    return (None,) * 4 if norm is None else (*_typed(norm.weight), float(norm.eps), norm.offset)

"""`Kernels` for the CPU, implemented by the C kernels in `csrc`.

Activations are float32. The only exception is a matmul's input, which is bfloat16 if the weights
are bfloat16 and the CPU has AVX512-BF16.
"""

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import AddLora, Blocks, HybridKernels, Kernels, Norm, PagedAttention, Rope
from server.platforms.cpu.experts import NativeExperts
from server.platforms.cpu.hybrid import NativeHybrid
from server.platforms.cpu.stream import DTYPES, Argument, Stream
from server.platforms.torch_ops.attention import SdpaAttention

_MAX_BLOCKS = 4  # MAX_BLOCKS in matmul.h
_PARTIALS = 16384  # one per head and 256 tokens; a step that needs more merges its splits serially


class NativeKernels(Kernels):
    def __init__(self, stream: Stream, dtype: torch.dtype, *, sdpa: bool = False) -> None:
        """`dtype` is the weights' dtype. `sdpa` selects torch's attention, which has no graphs."""
        self._stream, self._sdpa = stream, sdpa
        bf16_dot = dtype == torch.bfloat16 and stream.library.instruction_set == "avx512_bf16"
        self._matmul_dtype = torch.bfloat16 if bf16_dot else torch.float32

    def embedding(self, input_ids: Tensor, table: Tensor, vocab_start: int) -> Tensor:
        rows, (height, width) = len(input_ids), table.shape
        out, shard = self._stream.empty(rows, width), (vocab_start, height)
        self._stream.launch("embedding", rows, out, input_ids, *_typed(table), width, *shard)
        return out

    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        self._stream.launch("scatter_rows", len(x), *_typed(table), indices, *_typed(x), x.shape[1])

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        rows, width = residual.shape
        out = self._stream.empty(rows, width, dtype=self._matmul_dtype)
        self._stream.launch("add_rms_norm", rows, *_typed(out), x, residual, width, *_norm(norm))
        return out

    def matmul(self, x: Tensor, blocks: Blocks, bias: Tensor | None) -> Tensor:
        rows, width = x.shape
        assert len(blocks) <= _MAX_BLOCKS and x.dtype in (torch.float32, self._matmul_dtype)
        stack: list[Argument] = [None] * (2 * _MAX_BLOCKS)
        height = 0
        for index, block in enumerate(blocks):
            stack[2 * index : 2 * index + 2] = block, block.shape[0]
            height += block.shape[0]
        out, dtype = self._stream.empty(rows, height), DTYPES[blocks[0].dtype]
        self._stream.launch("matmul", rows, out, *_typed(x), width, dtype, bias, *stack)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = self._stream.empty(rows, width, dtype=self._matmul_dtype)
        self._stream.launch("silu_mul", rows, *_typed(out), gate_up, width, 1)
        return out

    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention:
        if self._sdpa:
            return SdpaAttention(batch, rope, heads)
        return NativeAttention(self._stream, batch, rope, heads, self._matmul_dtype)

    def experts(self, config: ExpertsConfig, gate_up: Blocks, down: Blocks) -> NativeExperts:
        return NativeExperts(self._stream, config, gate_up, down)

    def hybrid(self) -> HybridKernels:
        return NativeHybrid(self._stream, self._matmul_dtype)

    def lora(self, adapter_slots: Tensor) -> AddLora:
        from server.platforms.cpu.lora import NativeLora

        return NativeLora(self._stream, adapter_slots)

    def is_finite(self, matrix: Tensor) -> bool:
        """Multiply by zeros, which gives NaN for a bad weight. No other scan is as fast."""
        zeros = torch.zeros(1, matrix.shape[1], dtype=self._matmul_dtype)
        return not self.matmul(zeros, [matrix], None).any()


class NativeAttention:
    """Within a page, the cache has the layout of `csrc/cache.h`, not that of the tensor's shape."""

    def __init__(
        self, stream: Stream, batch: ForwardBatch, rope: Rope, heads: int, dtype: torch.dtype
    ) -> None:
        self._stream, self._batch, self._heads, self._dtype = stream, batch, heads, dtype
        rows, pairs = len(batch.input_ids), len(rope.frequencies)
        self._cos_sin = stream.empty(rows, 2 * pairs)
        stream.launch(
            "rope_table", rows, self._cos_sin, batch.positions, rope.frequencies, pairs, rope.scale
        )
        self._partials: Tensor | None = None
        self._seq_ids = None
        if batch.chunks:
            seq_ids = list(range(batch.num_decodes))
            for seq_id, chunk in enumerate(batch.chunks, batch.num_decodes):
                seq_ids += [seq_id] * chunk.num_tokens
            self._seq_ids = torch.tensor(seq_ids, dtype=torch.int32)

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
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
        stream.launch("attention", rows, *arguments)
        stream.launch("attention_merge", rows, *arguments)
        return out


def _typed(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, DTYPES[tensor.dtype]


def _norm(norm: Norm | None) -> tuple[Argument, ...]:
    return (None,) * 4 if norm is None else (*_typed(norm.weight), float(norm.eps), norm.offset)

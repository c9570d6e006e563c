"""The model's operations through the C kernels.

Values between operations are float32. Only a matmul's input is bfloat16, and only where both the
weights and the instruction set are.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import (
    HybridKernels,
    Kernels,
    LoraWeights,
    Norm,
    PagedAttention,
    RoutedExperts,
)
from server.layers.rope import Rope
from server.platforms.cpu.stream import Argument, Stream
from server.platforms.torch_ops.attention import SdpaAttention

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `enum dtype`
_MAX_BLOCKS = 4
_PARTIALS = 16384  # one for each head and 256 tokens; a step that needs more does not split spans


class NativeKernels(Kernels):
    def __init__(self, stream: Stream, dtype: torch.dtype, *, sdpa: bool = False) -> None:
        """`dtype` is the weights'. With `sdpa`, attention is torch's and cannot be recorded."""
        self._stream, self._sdpa = stream, sdpa
        pairs = dtype == torch.bfloat16 and stream.library.instruction_set == "avx512_bf16"
        self._matmul_dtype = torch.bfloat16 if pairs else torch.float32

    def embedding(self, tokens: Tensor, table: Tensor, first_token: int) -> Tensor:
        height, width = table.shape
        out = self._stream.empty(len(tokens), width)
        self._stream.launch(
            "embedding", len(tokens), out, tokens, *_typed(table), width, first_token, height
        )
        return out

    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        self._stream.launch("scatter_rows", len(x), *_typed(table), indices, *_typed(x), x.shape[1])

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        rows, width = residual.shape
        out = self._stream.empty(rows, width, dtype=self._matmul_dtype)
        self._stream.launch("add_rms_norm", rows, *_typed(out), x, residual, width, *_norm(norm))
        return out

    def matmul(self, x: Tensor, blocks: Sequence[Tensor], bias: Tensor | None) -> Tensor:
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
        return _Attention(self._stream, batch, rope, heads, self._matmul_dtype)

    def experts(
        self, config: ExpertsConfig, gate_up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> RoutedExperts:
        from server.platforms.cpu.experts import NativeExperts

        return NativeExperts(self._stream, config, gate_up, down)

    def hybrid(self) -> HybridKernels:
        from server.platforms.cpu.hybrid import NativeHybrid

        return NativeHybrid(self._stream, self._matmul_dtype)

    def lora(self, slots: Tensor) -> Callable[[Tensor, Tensor, LoraWeights], None]:
        from server.platforms.cpu.lora import NativeLora

        return NativeLora(self._stream, slots)

    def is_finite(self, matrix: Tensor) -> bool:
        """Zero times anything else is NaN, and the matmul is the quickest way through memory."""
        zeros = torch.zeros(1, matrix.shape[1], dtype=self._matmul_dtype)
        return not self.matmul(zeros, [matrix], None).any()


class _Attention:
    """Inside each page, the cache is laid out as `csrc/cache.h` says, whatever its shape says."""

    def __init__(
        self, stream: Stream, batch: ForwardBatch, rope: Rope, heads: int, dtype: torch.dtype
    ) -> None:
        self._stream, self._batch, self._heads, self._dtype = stream, batch, heads, dtype
        rows, pairs = len(batch.input_ids), len(rope.frequencies)
        self._table = stream.empty(rows, 2 * pairs)
        stream.launch(
            "rope_table", rows, self._table, batch.positions, rope.frequencies, pairs, rope.scale
        )
        self._partials: Tensor | None = None
        self._sequences = None
        if batch.chunks:
            sequences = list(range(batch.num_decodes))
            for sequence, chunk in enumerate(batch.chunks, batch.num_decodes):
                sequences += [sequence] * chunk.num_tokens
            self._sequences = torch.tensor(sequences, dtype=torch.int32)

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
        stream, batch, heads, rows = self._stream, self._batch, self._heads, qkv.shape[0]
        _, both_heads, head_dim = cache.shape
        paged = (*_typed(cache), both_heads // 2, head_dim)
        norms = (*_norm(q_norm), *_norm(k_norm))
        table = self._table, self._table.shape[1] // 2
        stream.launch(
            "rope_and_store", rows, qkv, *table, batch.slot_mapping, heads, *paged, *norms
        )
        if self._partials is None:
            self._partials = stream.empty(_PARTIALS, head_dim + 2)
        out = stream.empty(rows, heads * head_dim, dtype=self._dtype)
        history = (batch.positions, self._sequences, batch.page_table, batch.page_table.shape[1])
        arguments = (*_typed(out), qkv, heads, *paged, *history, window, self._partials, _PARTIALS)
        stream.launch("attention", rows, *arguments)
        stream.launch("attention_merge", rows, *arguments)
        return out


def _typed(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, DTYPES[tensor.dtype]


def _norm(norm: Norm | None) -> tuple[Argument, ...]:
    return (None,) * 4 if norm is None else (*_typed(norm.weight), float(norm.eps), norm.offset)

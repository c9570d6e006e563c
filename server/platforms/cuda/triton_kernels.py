"""The model's operations through the Triton kernels. Matmuls are cuBLAS's."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from server.core.config import PAGE_SIZE, ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import (
    HybridKernels,
    LoraWeights,
    Norm,
    PagedAttention,
    RoutedExperts,
)
from server.layers.rope import Rope
from server.platforms.cuda.kernels import fused
from server.platforms.cuda.kernels.attention import decode_attention, prefill_attention
from server.platforms.torch_ops.kernels import TorchKernels


class TritonKernels(TorchKernels):
    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        # Zeros cost less than compiling a second kernel for the first layer.
        return fused.add_rms_norm(torch.zeros_like(residual) if x is None else x, residual, *norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return fused.silu_mul(gate_up)

    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention:
        return _Attention(batch, rope, heads, self._capability)

    def hybrid(self) -> HybridKernels:
        from server.platforms.cuda.hybrid import TritonHybrid

        return TritonHybrid()

    def lora(self, slots: Tensor) -> Callable[[Tensor, Tensor, LoraWeights], None]:
        from server.platforms.cuda.kernels.lora import add_lora

        return partial(add_lora, slots)

    def experts(
        self, config: ExpertsConfig, gate_up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> RoutedExperts:
        return _Experts(config, gate_up, down)


class _Experts:
    def __init__(
        self, config: ExpertsConfig, gate_up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> None:
        self._config = config
        self.gate_up, self.down = (
            one.unflatten(0, (config.count, -1)) for (one,) in (gate_up, down)
        )

    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        from server.platforms.cuda.kernels.experts import routed_experts

        top_k, normalizes = self._config.top_k, self._config.normalizes
        return routed_experts(x, logits, shared, self.gate_up, self.down, top_k, normalizes)


class _Attention:
    def __init__(
        self, batch: ForwardBatch, rope: Rope, heads: int, capability: tuple[int, int]
    ) -> None:
        self._batch, self._heads, self._capability = batch, heads, capability
        self._cos, self._sin = rope.cos_sin(batch.positions)
        if batch.chunks:
            self._longest = max(chunk.num_tokens for chunk in batch.chunks)

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
        batch, n = self._batch, self._batch.num_decodes
        qkv = qkv.view(len(qkv), -1, cache.shape[2])
        norms = (q_norm.weight, *k_norm) if q_norm and k_norm else (None, None, 0, 0)
        fused.rope_and_store(
            qkv, self._cos, self._sin, cache, batch.slot_mapping, self._heads, *norms
        )
        q, table, lengths = qkv[:, : self._heads], batch.page_table, batch.seq_lens
        parts = []
        if n:
            parts.append(decode_attention(q[:n], cache, table[:n], lengths[:n], PAGE_SIZE, window))
        if (starts := batch.chunk_starts) is not None:
            chunks = q[n:], cache, table[n:], lengths[n:], starts, self._longest
            parts.append(prefill_attention(*chunks, PAGE_SIZE, self._capability, window))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

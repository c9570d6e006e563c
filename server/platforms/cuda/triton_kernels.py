"""`Kernels` for CUDA, implemented by the Triton kernels. cuBLAS runs the dense matmuls."""

from functools import partial

import torch
from torch import Tensor

from server.core.config import PAGE_SIZE, ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import AddLora, Blocks, HybridKernels, Norm, Rope, RoutedExperts
from server.platforms.cuda.kernels import fused
from server.platforms.cuda.kernels.attention import decode_attention, prefill_attention
from server.platforms.torch_ops.attention import rope_cos_sin
from server.platforms.torch_ops.kernels import TorchKernels


class TritonKernels(TorchKernels):
    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm[Tensor]) -> Tensor:
        # For the first layer, adding zeros is cheaper than compiling a second kernel.
        return fused.add_rms_norm(torch.zeros_like(residual) if x is None else x, residual, *norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return fused.silu_mul(gate_up)

    def attention(
        self, batch: ForwardBatch[Tensor], rope: Rope[Tensor], heads: int
    ) -> "TritonAttention":
        return TritonAttention(batch, rope, heads, self._capability)

    def hybrid(self) -> HybridKernels[Tensor]:
        from server.platforms.cuda.kernels.delta_net import TritonHybrid

        return TritonHybrid()

    def lora(self, adapter_slots: Tensor) -> AddLora[Tensor]:
        from server.platforms.cuda.kernels.lora import add_lora

        return partial(add_lora, adapter_slots)

    def experts(
        self, config: ExpertsConfig, gate_up: Blocks[Tensor], down: Blocks[Tensor]
    ) -> RoutedExperts[Tensor]:
        from server.platforms.cuda.kernels.experts import ExpertWeight, TritonExperts

        stacks = (stack.unflatten(0, (config.count, -1)) for (stack,) in (gate_up, down))
        return TritonExperts(config, *map(ExpertWeight, stacks))


class TritonAttention:
    def __init__(
        self,
        batch: ForwardBatch[Tensor],
        rope: Rope[Tensor],
        heads: int,
        capability: tuple[int, int],
    ) -> None:
        self._batch, self._heads, self._capability = batch, heads, capability
        self._cos, self._sin = rope_cos_sin(rope, batch.positions)
        if batch.chunks:
            self._max_query_len = max(chunk.num_tokens for chunk in batch.chunks)

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        q_norm: Norm[Tensor] | None,
        k_norm: Norm[Tensor] | None,
        window: int = 0,
    ) -> Tensor:
        batch, heads = self._batch, self._heads
        qkv = qkv.view(len(qkv), -1, cache.shape[2])
        norms = (q_norm.weight, *k_norm) if q_norm and k_norm else (None, None, 0, 0)
        fused.rope_and_store(qkv, self._cos, self._sin, cache, batch.slot_mapping, heads, *norms)
        q, table, seq_lens = qkv[:, :heads], batch.page_table, batch.seq_lens
        parts = []
        if n := batch.num_decodes:
            parts.append(decode_attention(q[:n], cache, table[:n], seq_lens[:n], PAGE_SIZE, window))
        if (starts := batch.chunk_starts) is not None:
            chunks = q[n:], cache, table[n:], seq_lens[n:], starts, self._max_query_len
            parts.append(prefill_attention(*chunks, PAGE_SIZE, self._capability, window))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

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

        return TritonHybrid(self._capability)

    def lora(self, adapter_slots: Tensor) -> AddLora[Tensor]:
        from server.platforms.cuda.kernels.lora import add_lora

        return partial(add_lora, adapter_slots)

    def experts(
        self, config: ExpertsConfig, gate_up: Blocks[Tensor], down: Blocks[Tensor]
    ) -> RoutedExperts[Tensor]:
        from server.platforms.cuda.kernels.experts import TritonExperts, UnquantizedMlps

        return TritonExperts(config, UnquantizedMlps(config.count, *gate_up, *down))


class TritonAttention:
    def __init__(
        self,
        batch: ForwardBatch[Tensor],
        rope: Rope[Tensor],
        heads: int,
        capability: tuple[int, int],
    ) -> None:
        self._heads, self._capability = heads, capability
        self._cos, self._sin = rope_cos_sin(rope, batch.positions)
        self._slot_mapping, self._chunk_starts = batch.slot_mapping, batch.chunk_starts
        # Every layer needs these views, and an eager step is bound by the host's time.
        self._num_decodes = decodes = batch.num_decodes
        self._decodes = batch.page_table[:decodes], batch.seq_lens[:decodes]
        self._chunks = batch.page_table[decodes:], batch.seq_lens[decodes:]
        self._max_query_len = max((chunk.num_tokens for chunk in batch.chunks), default=0)

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        q_norm: Norm[Tensor] | None,
        k_norm: Norm[Tensor] | None,
        window: int = 0,
    ) -> Tensor:
        heads, tokens, head_dim = self._heads, qkv.shape[0], cache.shape[2]
        qkv, out = qkv.view(tokens, -1, head_dim), qkv.new_empty((tokens, heads * head_dim))
        norms = (q_norm.weight, *k_norm) if q_norm and k_norm else (None, None, 0, 0)
        fused.rope_and_store(qkv, self._cos, self._sin, cache, self._slot_mapping, heads, *norms)
        q = qkv[:, :heads]
        if decodes := self._num_decodes:
            decode_attention(q, cache, *self._decodes, PAGE_SIZE, window, out)
        if self._chunk_starts is not None:
            chunks = q[decodes:], cache, *self._chunks, self._chunk_starts, self._max_query_len
            prefill_attention(*chunks, PAGE_SIZE, self._capability, window, out[decodes:])
        return out

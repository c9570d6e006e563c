"""`Kernels` for CUDA, implemented by the Triton kernels. cuBLAS runs the dense matmuls."""

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import Blocks, HybridKernels, LoraKernels, Norm, Rope, RoutedExperts
from server.platforms.cuda.kernels import fused
from server.platforms.cuda.kernels.attention import DecodeAttention, Heads, PrefillAttention
from server.platforms.device import import_optional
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
        hybrid: HybridKernels[Tensor] = import_optional("triton_hybrid")(self._capability)
        return hybrid

    def lora(self, adapter_slots: Tensor) -> LoraKernels[Tensor]:
        lora: LoraKernels[Tensor] = import_optional("triton_lora")(adapter_slots)
        return lora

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
        self._batch, self._heads, self._capability = batch, heads, capability
        self._cos, self._sin = rope_cos_sin(rope, batch.positions_for_rope())
        # An eager step is bound by the host's time, so layers with the same window share the setup.
        self._by_window: dict[int, list[DecodeAttention | PrefillAttention]] = {}

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        q_norm: Norm[Tensor] | None,
        k_norm: Norm[Tensor] | None,
        window: int = 0,
    ) -> Tensor:
        slots, heads = self._batch.slot_mapping, self._heads
        norms = (q_norm.weight, *k_norm) if q_norm and k_norm else (None, None, 0, 0)
        fused.rope_and_store(qkv, self._cos, self._sin, cache, slots, heads, *norms)
        if window not in self._by_window:
            self._by_window[window] = self._set_up(cache, window)
        out = qkv.new_empty((qkv.shape[0], heads * cache.shape[2]))
        for attend in self._by_window[window]:
            attend(qkv, cache, out)
        return out

    def _set_up(self, cache: Tensor, window: int) -> list[DecodeAttention | PrefillAttention]:
        batch, heads = (
            self._batch,
            Heads(self._heads, cache.shape[1] // 2, cache.shape[2], cache.dtype),
        )
        table, seq_lens = batch.page_table, batch.seq_lens
        parts: list[DecodeAttention | PrefillAttention] = []
        if decodes := batch.num_decodes:
            parts.append(DecodeAttention(heads, table[:decodes], seq_lens[:decodes], window))
        if (starts := batch.chunk_starts) is not None:
            longest = max(chunk.num_tokens for chunk in batch.chunks)
            chunks = table[decodes:], seq_lens[decodes:], window, starts + decodes, longest
            parts.append(PrefillAttention(heads, *chunks, self._capability))
        return parts

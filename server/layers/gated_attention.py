"""Attention with an output gate. The QKV projection puts each head's gate after its query."""

from __future__ import annotations

from typing import TYPE_CHECKING

from server.core.config import ModelConfig
from server.layers.attention import Attention

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.forward_batch import ForwardBatch
    from server.core.kernels import PagedAttention
    from server.layers.weights import Weights


class GatedAttention(Attention):
    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None:
        super().__init__(config, weights, window)
        self._heads = config.local_heads(weights.device.group.size)[0]
        self._head_dim, self._kernels = config.head_dim, weights.kernels.hybrid()

    def __call__(
        self, x: Tensor, cache: Tensor, attend: PagedAttention, batch: ForwardBatch
    ) -> Tensor:
        qkv, gates = self._kernels.split_gates(self.qkv(x), self._heads, self._head_dim)
        attended = attend(qkv, cache, self.q_norm, self.k_norm, self.window)
        return self.o(self._kernels.sigmoid_mul(gates, attended))

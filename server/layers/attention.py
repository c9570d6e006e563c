"""Grouped-query attention with RoPE. Tensor parallelism shards the heads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from server.core.buffer import Buffer
from server.core.config import ModelConfig
from server.layers.caches import KVCacheSpec, StateSpec
from server.layers.parameters import ParameterSpec, Part, linear_spec, norm_spec

if TYPE_CHECKING:
    from server.core.forward_batch import ForwardBatch
    from server.core.kernels import PagedAttention
    from server.layers.weights import Weights


class TokenMixer(Protocol):
    """The block that mixes a token with earlier tokens: attention, or a recurrent layer."""

    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]: ...

    @staticmethod
    def cache(config: ModelConfig, tp_size: int) -> KVCacheSpec | StateSpec: ...

    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None: ...

    def __call__(
        self, x: Buffer, cache: Buffer, attend: PagedAttention, batch: ForwardBatch
    ) -> Buffer: ...


class Attention:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        hidden, dim = config.hidden_size, config.head_dim
        q_size, kv_size = config.num_heads * dim, config.num_kv_heads * dim
        heads, kv_heads = config.local_heads(tp_size)
        first_kv_head = rank * config.num_kv_heads // tp_size
        q = (rank * heads * dim, (rank + 1) * heads * dim)
        kv = (first_kv_head * dim, (first_kv_head + kv_heads) * dim)
        per_head = 1 + config.attention_gate  # a gate follows each query head
        q_rows = (per_head * q[0], per_head * q[1])
        yield from linear_spec(
            "qkv",
            Part("self_attn.q_proj", (per_head * q_size, hidden), (0, q_rows), rotary=True),
            Part("self_attn.k_proj", (kv_size, hidden), (0, kv), rotary=True),
            Part("self_attn.v_proj", (kv_size, hidden), (0, kv)),
            bias=config.qkv_bias,
        )
        if config.qk_norm:
            yield norm_spec("q_norm", "self_attn.q_norm", dim)
            yield norm_spec("k_norm", "self_attn.k_norm", dim)
        o = Part("self_attn.o_proj", (hidden, q_size), (1, q))
        yield from linear_spec("o", o, bias=config.o_bias)

    @staticmethod
    def cache(config: ModelConfig, tp_size: int) -> KVCacheSpec:
        return KVCacheSpec(config.local_heads(tp_size)[1], config.head_dim)

    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None:
        self.window = window
        self.qkv = weights.linear("qkv")
        self.q_norm = weights.norm("q_norm", config) if config.qk_norm else None
        self.k_norm = weights.norm("k_norm", config) if config.qk_norm else None
        self.o = weights.linear("o", row_parallel=True)

    def __call__(
        self, x: Buffer, cache: Buffer, attend: PagedAttention, batch: ForwardBatch
    ) -> Buffer:
        return self.o(attend(self.qkv(x), cache, self.q_norm, self.k_norm, self.window))


class GatedAttention(Attention):
    """Attention with an output gate. The QKV projection puts each head's gate after its query."""

    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None:
        super().__init__(config, weights, window)
        self._heads = config.local_heads(weights.device.group.size)[0]
        self._head_dim, self._kernels = config.head_dim, weights.kernels.hybrid()

    def __call__(
        self, x: Buffer, cache: Buffer, attend: PagedAttention, batch: ForwardBatch
    ) -> Buffer:
        qkv, gates = self._kernels.split_gates(self.qkv(x), self._heads, self._head_dim)
        attended = attend(qkv, cache, self.q_norm, self.k_norm, self.window)
        return self.o(self._kernels.sigmoid_mul(gates, attended))

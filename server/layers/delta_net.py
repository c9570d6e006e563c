"""The gated delta net: linear attention, whose state has one size however long the sequence is.

Each token's q, k and v pass through a short causal convolution. Each value head then keeps a matrix
S, which decays and is corrected towards the token's value:

    S = decay S;  S += k (beta (v - kᵀ S))ᵀ;  out = norm(qᵀ S) silu(z)

Ranks divide the key heads, each with its value heads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from server.core.config import DeltaNetConfig, ModelConfig
from server.layers.caches import StateSpec
from server.layers.parameters import ParameterSpec, Part, linear_spec, norm_spec

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.forward_batch import ForwardBatch
    from server.core.kernels import PagedAttention
    from server.layers.weights import Weights


class DeltaWeights(NamedTuple):
    """All but the convolution's are float32."""

    conv: Tensor  # [channels, 1, taps], the newest token's tap last
    a_log: Tensor  # by value head
    dt_bias: Tensor  # by value head
    norm: Tensor  # [value_dim]
    eps: float


class Columns(NamedTuple):
    """Where the projections put the first key head's parts, and how far on the next one's are."""

    qk_step: int  # the first q is at 0
    k: int
    v: int
    z: int
    vz_step: int
    a: int  # the first b is at 0
    ba_step: int


def columns(config: DeltaNetConfig) -> Columns:
    keys, group = config.key_dim, config.value_heads // config.key_heads
    values = group * config.value_dim
    if config.grouped:
        step = 2 * (keys + values)
        return Columns(step, keys, 2 * keys, 2 * keys + values, step, group, 2 * group)
    k = config.key_heads * keys
    return Columns(keys, k, 2 * k, config.channels, values, config.value_heads, group)


def state_sizes(config: DeltaNetConfig) -> tuple[int, int]:
    """A slot has every head's S, and then the convolution's last inputs, oldest token first."""
    matrices = config.value_heads * config.key_dim * config.value_dim
    return matrices, (config.taps - 1) * config.channels


def _local(config: ModelConfig, tp_size: int) -> DeltaNetConfig:
    whole = config.delta_net
    assert whole is not None
    key_heads, value_heads = whole.key_heads // tp_size, whole.value_heads // tp_size
    return replace(whole, key_heads=key_heads, value_heads=value_heads)


class GatedDeltaNet:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        net, hidden = _local(config, 1), config.hidden_size
        keys, values = net.key_heads * net.key_dim, net.value_heads * net.value_dim

        def share(name: str, runs: list[int], *inner: int) -> Iterator[Part]:
            """The rank's part of each run of a tensor's rows."""
            top, shape = 0, (sum(runs), *inner)
            for run in runs if tp_size > 1 else shape[:1]:
                span = top + rank * run // tp_size, top + (rank + 1) * run // tp_size
                yield Part(f"linear_attn.{name}", shape, (0, span))
                top += run

        # Two matmuls, since quantized checkpoints leave b and a as they are.
        if net.grouped:
            qkvz = [*share("in_proj_qkvz", [net.channels + values], hidden)]
            ba = [*share("in_proj_ba", [2 * net.value_heads], hidden)]
        else:
            qkvz = [*share("in_proj_qkv", [keys, keys, values], hidden)]
            qkvz += share("in_proj_z", [values], hidden)
            ba = [part for n in "ba" for part in share(f"in_proj_{n}", [net.value_heads], hidden)]
        yield from linear_spec("qkvz", *qkvz, bias=False)
        yield from linear_spec("ba", *ba, bias=False)
        conv = share("conv1d.weight", [keys, keys, values], 1, net.taps)
        yield ParameterSpec("conv", "vector", tuple(conv))
        for name in ("A_log", "dt_bias"):
            parts = tuple(share(name, [net.value_heads]))
            yield ParameterSpec(name.lower(), "vector", parts, dtype="float32")
        yield norm_spec("out_norm", "linear_attn.norm", net.value_dim)._replace(dtype="float32")
        ours = rank * values // tp_size, (rank + 1) * values // tp_size
        out = Part("linear_attn.out_proj", (hidden, values), (1, ours))
        yield from linear_spec("out", out, bias=False)

    @staticmethod
    def cache(config: ModelConfig, tp_size: int) -> StateSpec:
        return StateSpec(sum(state_sizes(_local(config, tp_size))))

    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None:
        self.qkvz, self.ba = weights.linear("qkvz"), weights.linear("ba")
        names = ("conv", "a_log", "dt_bias", "out_norm.weight")
        conv, a_log, dt_bias, norm = (weights.blocks(name)[0] for name in names)
        self.weights = DeltaWeights(conv, a_log, dt_bias, norm, config.rms_norm_eps)
        self.out = weights.linear("out", row_parallel=True)
        self._config = _local(config, weights.device.group.size)
        self._kernels = weights.kernels.hybrid()

    def __call__(
        self, x: Tensor, cache: Tensor, attend: PagedAttention, batch: ForwardBatch
    ) -> Tensor:
        qkvz, ba = self.qkvz(x), self.ba(x)
        x = self._kernels.delta_rule(self._config, self.weights, qkvz, ba, cache, batch)
        return self.out(x)

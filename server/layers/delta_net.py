"""The gated delta net: linear attention, whose state does not grow with the sequence.

Each token's q, k and v pass through a short causal convolution. Each value head then keeps a matrix
S, which decays and is corrected towards the token's value:

    S = decay S;  S += k (beta (v - kᵀ S))ᵀ;  out = norm(qᵀ S) silu(z)

Tensor parallelism shards the key heads, each together with its value heads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from server.core.buffer import Buffer
from server.core.config import DeltaNetConfig, ModelConfig
from server.core.kernels import DeltaWeights, PagedAttention
from server.layers.caches import StateSpec
from server.layers.parameters import ParameterSpec, Part, linear_spec, norm_spec

if TYPE_CHECKING:
    from server.core.forward_batch import ForwardBatch
    from server.layers.weights import Weights


class ProjectionLayout(NamedTuple):
    """The columns of the first key head's q, k, v, z, b and a, and the steps to the next head's."""

    qk_step: int  # q starts at column 0 of `qkvz`
    k: int
    v: int
    z: int
    vz_step: int
    a: int  # b starts at column 0 of `ba`
    ba_step: int


def projection_layout(config: DeltaNetConfig) -> ProjectionLayout:
    keys, group = config.key_dim, config.value_heads // config.key_heads
    values = group * config.value_dim
    if config.grouped:
        step = 2 * (keys + values)
        return ProjectionLayout(step, keys, 2 * keys, 2 * keys + values, step, group, 2 * group)
    k = config.key_heads * keys
    return ProjectionLayout(keys, k, 2 * k, config.channels, values, config.value_heads, group)


def state_sizes(config: DeltaNetConfig) -> tuple[int, int]:
    """Return the sizes in a state slot: every head's S, then the convolution's history."""
    matrices = config.value_heads * config.key_dim * config.value_dim
    return matrices, (config.taps - 1) * config.channels


def _local_config(config: ModelConfig, tp_size: int) -> DeltaNetConfig:
    net = config.delta_net
    assert net is not None
    key_heads, value_heads = net.key_heads // tp_size, net.value_heads // tp_size
    return replace(net, key_heads=key_heads, value_heads=value_heads)


class GatedDeltaNet:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        net, hidden = _local_config(config, 1), config.hidden_size
        keys, values = net.key_heads * net.key_dim, net.value_heads * net.value_dim

        def shard(name: str, sections: list[int], *inner: int) -> Iterator[Part]:
            """Yield this rank's rows of each section of a stored tensor, such as q, k and v."""
            start, shape = 0, (sum(sections), *inner)
            for size in sections if tp_size > 1 else shape[:1]:
                rows = start + rank * size // tp_size, start + (rank + 1) * size // tp_size
                yield Part(f"linear_attn.{name}", shape, (0, rows))
                start += size

        # b and a get their own matmul, because quantized checkpoints leave them unquantized.
        if net.grouped:
            qkvz = [*shard("in_proj_qkvz", [net.channels + values], hidden)]
            ba = [*shard("in_proj_ba", [2 * net.value_heads], hidden)]
        else:
            qkvz = [*shard("in_proj_qkv", [keys, keys, values], hidden)]
            qkvz += shard("in_proj_z", [values], hidden)
            ba = [part for n in "ba" for part in shard(f"in_proj_{n}", [net.value_heads], hidden)]
        yield from linear_spec("qkvz", *qkvz, bias=False)
        yield from linear_spec("ba", *ba, bias=False)
        conv = shard("conv1d.weight", [keys, keys, values], 1, net.taps)
        yield ParameterSpec("conv", "vector", tuple(conv))
        for name in ("A_log", "dt_bias"):
            parts = tuple(shard(name, [net.value_heads]))
            yield ParameterSpec(name.lower(), "vector", parts, dtype="float32")
        yield norm_spec("out_norm", "linear_attn.norm", net.value_dim)._replace(dtype="float32")
        columns = rank * values // tp_size, (rank + 1) * values // tp_size
        out = Part("linear_attn.out_proj", (hidden, values), (1, columns))
        yield from linear_spec("out", out, bias=False)

    @staticmethod
    def cache(config: ModelConfig, tp_size: int) -> StateSpec:
        return StateSpec(sum(state_sizes(_local_config(config, tp_size))))

    def __init__(self, config: ModelConfig, weights: Weights, window: int) -> None:
        self.qkvz, self.ba = weights.linear("qkvz"), weights.linear("ba")
        names = ("conv", "a_log", "dt_bias", "out_norm.weight")
        conv, a_log, dt_bias, norm = (weights.blocks(name)[0] for name in names)
        local = _local_config(config, weights.device.group.size)
        self.weights = DeltaWeights(local, conv, a_log, dt_bias, norm, config.rms_norm_eps)
        self.out = weights.linear("out", row_parallel=True)
        self._kernels = weights.kernels.hybrid()

    def __call__(
        self, x: Buffer, cache: Buffer, attend: PagedAttention, batch: ForwardBatch
    ) -> Buffer:
        qkvz, ba = self.qkvz(x), self.ba(x)
        return self.out(self._kernels.delta_rule(self.weights, qkvz, ba, cache, batch))

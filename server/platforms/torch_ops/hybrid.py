"""A hybrid model's own operations in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from server.core.config import DeltaNetConfig
from server.core.forward_batch import ForwardBatch
from server.layers.delta_net import DeltaWeights, state_sizes

_L2_EPS = 1e-6


class TorchHybrid:
    def split_gates(self, projected: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        gated, kv = projected.tensor_split([2 * heads * head_dim], 1)
        q, gates = gated.unflatten(1, (heads, 2, head_dim)).unbind(2)
        return torch.cat((q, kv.unflatten(1, (-1, head_dim))), 1).flatten(1), gates.flatten(1)

    def sigmoid_mul(self, gates: Tensor, x: Tensor) -> Tensor:
        return x.mul_(_nan_if_infinite(gates).sigmoid_())

    def delta_rule(
        self,
        config: DeltaNetConfig,
        weights: DeltaWeights,
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        assert batch.state_indices is not None
        (reads, writes), n = batch.state_indices, batch.num_decodes
        qkv, z, b, a = _unpack(config, qkvz.float(), _nan_if_infinite(ba.float()))
        rates = _nan_if_infinite(weights.a_log).exp()
        decay = (-rates * softplus(a + _nan_if_infinite(weights.dt_bias))).exp()
        tokens, parts = (qkv, decay, b.sigmoid()), []
        if n:
            first = states.index_select(0, reads[:n].clamp(min=0))
            state, decodes = first, [each[:n] for each in tokens]
            # Each round settles one more token of every run.
            for _ in range(batch.max_state_chain - 1):
                _step(config, weights.conv, state := state.clone(), *decodes)
                state = torch.where(reads[:n, None] < 0, state.roll(1, 0), first)
            parts.append(_step(config, weights.conv, state, *decodes))
            states[writes[:n]] = state.masked_fill_(writes[:n, None] == 0, 0)
        slots = writes.tolist() if batch.chunks else []
        for sequence, (start, size, _) in enumerate(batch.chunks, n):
            state = states.index_select(0, reads[sequence : sequence + 1])
            for row in range(start, start + size):
                token = (each[row : row + 1] for each in tokens)
                parts.append(_step(config, weights.conv, state, *token))
                if slots[row]:
                    states[slots[row]] = state[0]
        out = torch.cat(parts)
        out *= (out.square().mean(2, True) + weights.eps).rsqrt() * weights.norm
        return (out.flatten(1) * silu(z)).to(qkvz.dtype)


def _nan_if_infinite(x: Tensor) -> Tensor:
    """An infinite gate must not pass for one that is wide open, or verification would miss it."""
    return x + x * 0


def _unpack(config: DeltaNetConfig, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    """The convolution's channels, z, b and a."""
    if not config.grouped:
        return *qkvz.tensor_split([config.channels], 1), *ba.chunk(2, 1)
    values = config.value_heads // config.key_heads * config.value_dim
    sizes = [config.key_dim, config.key_dim, values, values]
    qkvz, ba = (each.unflatten(1, (config.key_heads, -1)) for each in (qkvz, ba))
    q, k, v, z, b, a = (x.flatten(1) for x in (*qkvz.split_with_sizes(sizes, 2), *ba.chunk(2, 2)))
    return torch.cat((q, k, v), 1), z, b, a


def _step(
    config: DeltaNetConfig, conv: Tensor, state: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """One token of each sequence. It moves `state` on, in place."""
    matrices, history = state.split_with_sizes(state_sizes(config), 1)
    window = torch.cat((history, qkv), 1)
    history.copy_(window[:, config.channels :])
    mixed = silu((window.unflatten(1, (config.taps, -1)) * conv[:, 0].t()).sum(1))
    qk, v = mixed.tensor_split([2 * config.key_heads * config.key_dim], 1)
    qk = qk.unflatten(1, (-1, 1, config.key_dim))
    qk = qk * (qk.square().sum(3, True) + _L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(config.value_heads // config.key_heads, 1).chunk(2, 1)
    s = matrices.unflatten(1, (config.value_heads, config.key_dim, config.value_dim))
    s *= decay[:, :, None, None]
    delta = (v.unflatten(1, (config.value_heads, 1, -1)) - k @ s) * beta[:, :, None, None]
    s.addcmul_(k.mT, delta)
    out: Tensor = (q @ s)[:, :, 0] * config.key_dim**-0.5
    return out

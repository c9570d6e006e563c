"""The operations of hybrid models in plain torch. The delta net runs one token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from server.core.config import DeltaNetConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import DeltaWeights
from server.layers.delta_net import state_sizes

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
        weights: DeltaWeights[Tensor],
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch[Tensor],
    ) -> Tensor:
        assert batch.state_indices is not None
        (reads, writes), num_decodes = batch.state_indices, batch.num_decodes
        qkv, z, b, a = _unpack(weights.config, qkvz.float(), _nan_if_infinite(ba.float()))
        rates = _nan_if_infinite(weights.a_log).exp()
        decay = (-rates * softplus(a + _nan_if_infinite(weights.dt_bias))).exp()
        inputs, parts = (qkv, decay, b.sigmoid()), []
        if num_decodes:
            initial = states.index_select(0, reads[:num_decodes].clamp(min=0))
            state, decodes = initial, [x[:num_decodes] for x in inputs]
            # Each round resolves one more token of every chain of draft tokens.
            for _ in range(batch.max_state_chain - 1):
                _step(weights, state := state.clone(), *decodes)
                state = torch.where(reads[:num_decodes, None] < 0, state.roll(1, 0), initial)
            parts.append(_step(weights, state, *decodes))
            states[writes[:num_decodes]] = state.masked_fill_(writes[:num_decodes, None] == 0, 0)
        state_slots = writes.tolist() if batch.chunks else []
        for sequence, (start, size, _) in enumerate(batch.chunks, num_decodes):
            state = states.index_select(0, reads[sequence : sequence + 1])
            for row in range(start, start + size):
                token = (x[row : row + 1] for x in inputs)
                parts.append(_step(weights, state, *token))
                if state_slots[row]:
                    states[state_slots[row]] = state[0]
        out = torch.cat(parts)
        out *= (out.square().mean(2, True) + weights.eps).rsqrt() * weights.norm
        return (out.flatten(1) * silu(z)).to(qkvz.dtype)


def _nan_if_infinite(x: Tensor) -> Tensor:
    """Turn infinity into NaN. A gate would hide an infinite input from verification."""
    return x + x * 0


def _unpack(config: DeltaNetConfig, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    """Split the projections into the convolution's channels, z, b and a."""
    if not config.grouped:
        return *qkvz.tensor_split([config.channels], 1), *ba.chunk(2, 1)
    values = config.value_heads // config.key_heads * config.value_dim
    sizes = [config.key_dim, config.key_dim, values, values]
    qkvz, ba = (x.unflatten(1, (config.key_heads, -1)) for x in (qkvz, ba))
    q, k, v, z, b, a = (x.flatten(1) for x in (*qkvz.split_with_sizes(sizes, 2), *ba.chunk(2, 2)))
    return torch.cat((q, k, v), 1), z, b, a


def _step(
    weights: DeltaWeights[Tensor], state: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Advance each sequence's `state` by one token, in place, and return the outputs."""
    config, conv = weights.config, weights.conv
    matrices, history = state.split_with_sizes(state_sizes(config), 1)
    window = torch.cat((history, qkv), 1)
    history.copy_(window[:, config.channels :])
    mixed = silu((window.unflatten(1, (config.taps, -1)) * conv[:, 0].t()).sum(1))
    qk, v = mixed.tensor_split([2 * config.key_heads * config.key_dim], 1)
    qk = qk.unflatten(1, (-1, 1, config.key_dim))
    qk = qk * (qk.square().sum(3, True) + _L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(config.value_heads // config.key_heads, 1).chunk(2, 1)
    matrix = matrices.unflatten(1, (config.value_heads, config.key_dim, config.value_dim))
    matrix *= decay[:, :, None, None]
    delta = (v.unflatten(1, (config.value_heads, 1, -1)) - k @ matrix) * beta[:, :, None, None]
    matrix.addcmul_(k.mT, delta)
    out: Tensor = (q @ matrix)[:, :, 0] * config.key_dim**-0.5
    return out

from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus

from tests.simulator.stand_ins import stands_in


def _chains(a):
    """Return the state slot that each chain of decodes reads, and its tokens."""
    reads = a.reads_ptr.tolist()
    edges = [token for token in range(a.decodes) if reads[token] >= 0]
    return [(reads[start], range(start, stop)) for start, stop in pairwise([*edges, a.decodes])]


def _chunks(a):
    """Return the state slot that each prefill chunk reads, and its tokens."""
    spans = [range(*span) for span in pairwise((a.decodes + a.starts_ptr).tolist())]
    return zip(a.reads_ptr[a.decodes :].tolist(), spans, strict=True)


def _by_key_head(a, x, first, step, size):
    """Gather `size` columns for each key head. The heads are `step` apart."""
    columns = first + torch.arange(a.KEY_HEADS)[:, None] * step + torch.arange(size)
    return x[:, columns.flatten()].float()


def _convolve(a, sequences):
    keys, values = a.KEY_HEADS * a.KEY_DIM, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM
    runs = (0, a.QK_STEP, a.KEY_DIM), (a.K, a.QK_STEP, a.KEY_DIM), (a.V, a.VZ_STEP, values)
    inputs = torch.cat([_by_key_head(a, a.qkvz_ptr, *run) for run in runs], 1)
    histories = a.states_ptr[:, (1 - a.TAPS) * inputs.shape[1] :].unflatten(1, (a.TAPS - 1, -1))
    for read, tokens in sequences:
        window = torch.cat((histories[read], inputs[tokens]))
        mixed = silu((window.unfold(0, a.TAPS, 1) * a.weight_ptr[:, 0]).sum(2))
        qk = mixed[:, : 2 * keys].unflatten(1, (-1, a.KEY_DIM))
        qk *= (qk.square().sum(2, True) + 1e-6).rsqrt()
        a.mixed_ptr[tokens] = mixed.to(a.mixed_ptr.dtype)
        for offset, slot in enumerate(a.writes_ptr[tokens].tolist(), 1):
            if slot:
                histories[slot] = window[offset : offset + a.TAPS - 1]


def _gates(a):
    """Return the logarithm of the decay, and beta. Each is [tokens, value heads]."""
    group = a.VALUE_HEADS // a.KEY_HEADS
    b, time = (_by_key_head(a, a.ba_ptr, first, a.BA_STEP, group) for first in (0, a.A))
    b, time, a_log = (x + x * 0 for x in (b, time + a.dt_bias_ptr, a.a_log_ptr))
    return -a_log.exp() * softplus(time), b.sigmoid()


def _recur(a, sequences, log_decay, beta):
    group, keys = a.VALUE_HEADS // a.KEY_HEADS, a.KEY_HEADS * a.KEY_DIM
    qk, v = a.mixed_ptr.float().tensor_split([2 * keys], 1)
    q, k = qk.unflatten(1, (-1, a.KEY_DIM, 1)).repeat_interleave(group, 1).chunk(2, 1)
    v, size = v.unflatten(1, (-1, a.VALUE_DIM, 1)), v.shape[1] * a.KEY_DIM
    decay, beta = log_decay.exp()[..., None, None], beta[..., None, None]
    for read, tokens in sequences:
        state = a.states_ptr[read, :size].view(a.VALUE_HEADS, a.VALUE_DIM, a.KEY_DIM)
        for t in tokens:
            state = state * decay[t]
            state += beta[t] * (v[t] - state @ k[t]) * k[t].mT
            a.out_ptr[t] = (state @ q[t]).flatten() * a.SCALE
            if slot := int(a.writes_ptr[t]):
                a.states_ptr[slot, :size] = state.flatten()


@stands_in("states_ptr", "mixed_ptr")
def _decode_conv_kernel(a):
    _convolve(a, _chains(a))


@stands_in("states_ptr", "out_ptr")
def _recurrent_rule_kernel(a):
    _recur(a, _chains(a), *_gates(a))


@stands_in("states_ptr", "mixed_ptr")
def _prefill_conv_kernel(a):
    _convolve(a, _chunks(a))


@stands_in("triangles_ptr", "log_decays_ptr")
def _solve_kernel(a):
    """Pass on only each token's gates, since the next stand-in takes one token at a time."""
    log_decay, beta = _gates(a)
    a.log_decays_ptr.copy_(log_decay.t())
    a.triangles_ptr[:, :, 0, 0] = beta


@stands_in("states_ptr", "out_ptr")
def _chunked_rule_kernel(a):
    _recur(a, _chunks(a), a.log_decays_ptr.t(), a.triangles_ptr[:, :, 0, 0].float())


@stands_in("out_ptr")
def _gated_norm_kernel(a):
    z = _by_key_head(a, a.qkvz_ptr, a.Z, a.VZ_STEP, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM)
    x = a.x_ptr.unflatten(1, (-1, a.VALUE_DIM))
    normed = x * (x.square().mean(2, True) + a.eps).rsqrt() * a.weight_ptr
    a.out_ptr.copy_(normed.flatten(1) * silu(z))

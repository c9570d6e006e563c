from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus

from tests.simulator.stand_ins import stands_in


def _spans(a, sequences):
    """Return each sequence's tokens."""
    chunks = [a.decodes + start for start in a.starts_ptr[: sequences - a.decodes + 1].tolist()]
    edges = [*range(a.decodes), *(chunks if sequences > a.decodes else [sequences])]
    spans, first = [list(range(*span)) for span in pairwise(edges)], 0
    for sequence, read in enumerate(a.reads_ptr.tolist()):
        if read < 0:  # this token continues the previous sequence
            spans[first].append(spans[sequence].pop())
        else:
            first = sequence
    return spans


def _by_key_head(a, x, first, step, size):
    """Gather `size` columns for each key head. The heads are `step` apart."""
    columns = first + torch.arange(a.KEY_HEADS)[:, None] * step + torch.arange(size)
    return x[:, columns.flatten()].float()


@stands_in("states_ptr", "mixed_ptr")
def _delta_conv_kernel(a):
    keys, values = a.KEY_HEADS * a.KEY_DIM, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM
    runs = (0, a.QK_STEP, a.KEY_DIM), (a.K, a.QK_STEP, a.KEY_DIM), (a.V, a.VZ_STEP, values)
    inputs = torch.cat([_by_key_head(a, a.qkvz_ptr, *run) for run in runs], 1)
    for history, tokens in zip(a.history_ptr, _spans(a, len(a.history_ptr)), strict=True):
        window = history.view(a.TAPS - 1, -1)
        for token in tokens:
            window = torch.cat((window[1 - a.TAPS :], inputs[token, None]))
            a.mixed_ptr[token] = silu((window * a.weight_ptr[:, 0].t()).sum(0))
            if slot := int(a.writes_ptr[token]):
                a.states_ptr[slot, -len(history) :] = window[1:].flatten()
    qk = a.mixed_ptr[:, : 2 * keys].unflatten(1, (-1, a.KEY_DIM))
    qk *= (qk.square().sum(2, True) + 1e-6).rsqrt()


@stands_in("states_ptr", "out_ptr")
def _delta_rule_kernel(a):
    group, keys = a.VALUE_HEADS // a.KEY_HEADS, a.KEY_HEADS * a.KEY_DIM
    qk, v = a.mixed_ptr.tensor_split([2 * keys], 1)
    q, k = qk.unflatten(1, (-1, a.KEY_DIM, 1)).repeat_interleave(group, 1).chunk(2, 1)
    v, size = v.unflatten(1, (-1, a.VALUE_DIM, 1)), v.shape[1] * a.KEY_DIM
    b, time = (_by_key_head(a, a.ba_ptr, first, a.BA_STEP, group) for first in (0, a.A))
    b, time, a_log = (x + x * 0 for x in (b, time + a.dt_bias_ptr, a.a_log_ptr))
    beta, decay = (x[..., None, None] for x in (b.sigmoid(), (-a_log.exp() * softplus(time)).exp()))
    for read, tokens in zip(a.reads_ptr.tolist(), _spans(a, len(a.reads_ptr)), strict=True):
        state = a.states_ptr[read, :size].view(a.VALUE_HEADS, a.VALUE_DIM, a.KEY_DIM)
        for t in tokens:
            state = state * decay[t]
            state += beta[t] * (v[t] - state @ k[t]) * k[t].mT
            a.out_ptr[t] = (state @ q[t]).flatten() * a.SCALE
            if slot := int(a.writes_ptr[t]):
                a.states_ptr[slot, :size] = state.flatten()


@stands_in("out_ptr")
def _gated_norm_kernel(a):
    z = _by_key_head(a, a.qkvz_ptr, a.Z, a.VZ_STEP, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM)
    x = a.x_ptr.unflatten(1, (-1, a.VALUE_DIM))
    normed = x * (x.square().mean(2, True) + a.eps).rsqrt() * a.weight_ptr
    a.out_ptr.copy_(normed.flatten(1) * silu(z))

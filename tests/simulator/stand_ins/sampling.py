import math

import torch

from server.core.sampler import MIN_WEIGHT
from tests.simulator.stand_ins import stands_in


@stands_in("logits_ptr", "scratch_ptr")
def _summarize_kernel(a):
    """Apply the masks. The only summary is the first value of a row, which is NaN or zero."""
    a.scratch_ptr[:, 0] = (a.logits_ptr * 0).sum(1)
    tokens = torch.arange(a.vocab_size)
    for row, offset in enumerate(a.masks_ptr[: len(a.logits_ptr)].tolist() if a.has_masks else ()):
        if offset:
            is_banned = a.masks_ptr[offset + tokens // 32] >> tokens % 32 & 1 == 0
            a.logits_ptr[row].masked_fill_(is_banned, -math.inf)


def _sample(logits, scale, min_weight, top_p, top_k, uniform):
    weights = ((logits - logits.max()) * scale).exp2().nan_to_num(0).double()
    cutoff = MIN_WEIGHT
    if top_k:
        cutoff = max(cutoff, weights.topk(int(top_k)).values[-1])
    if top_p < 1:
        ranked = weights[weights >= cutoff].sort(descending=True).values
        mass = ranked.cumsum(0)
        cutoff = ranked[torch.searchsorted(mass, top_p * mass[-1])]
    cumulative = (weights * (weights >= max(cutoff, min_weight))).cumsum(0)
    return torch.searchsorted(cumulative, uniform * cumulative[-1])


@stands_in("scratch_ptr", "tokens_ptr")
def _select_kernel(a):
    is_finite = a.scratch_ptr[:, 0] == 0
    a.tokens_ptr.copy_(torch.where(is_finite, a.logits_ptr.argmax(1), -1))
    rows = a.settings_ptr.view(len(a.logits_ptr), -1).tolist() if a.has_settings else ()
    for row, settings in enumerate(rows):
        if is_finite[row] and settings[3] != 1 and a.logits_ptr[row].max() > -math.inf:
            a.tokens_ptr[row] = _sample(a.logits_ptr[row], *settings)

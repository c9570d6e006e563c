"""What a mixture of experts computes, one token at a time and in float64."""

import torch
from torch.nn.functional import silu


def mixture(x, logits, shared, gate_up, down, top_k, normalizes):
    """`gate_up` is [experts, 2 * width, hidden], and `down` is [experts, hidden, width]."""
    x, logits, gate_up, down = (tensor.cpu().double() for tensor in (x, logits, gate_up, down))
    out = torch.zeros_like(x) if shared is None else logits[:, -1:].sigmoid() * shared.cpu()
    for row, probs in enumerate(logits[:, : len(down)].softmax(1)):
        topk_ids = probs.argsort(descending=True, stable=True)[:top_k]
        for expert in topk_ids:
            gate, up = (gate_up[expert] @ x[row]).chunk(2)
            weight = probs[expert] / (probs[topk_ids].sum() if normalizes else 1)
            out[row] += weight * (down[expert] @ (silu(gate) * up))
    return out

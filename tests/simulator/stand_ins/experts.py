import torch
from torch.nn.functional import silu

from tests.simulator.stand_ins import stands_in


def _split_table(a):
    """Return each expert's size and choices, and each token's experts and their weights."""
    sizes, members, rest = a.table_ptr.tensor_split([a.EXPERTS, a.EXPERTS * (1 + a.tokens)])
    ids, weights = rest.view(2, a.tokens, -1)
    return sizes, members.view(a.EXPERTS, -1), ids, weights.view(torch.float32)


@stands_in("table_ptr")
def _route_kernel(a):
    _, _, ids, weights = _split_table(a)
    logits = a.logits_ptr[:, : a.EXPERTS].float()
    shares, chosen = (logits + logits * 0).softmax(1).topk(a.TOP_K)
    ids.copy_(chosen)
    weights.copy_(shares / shares.sum(1, True) if a.RENORMALIZE else shares)


@stands_in("table_ptr")
def _group_kernel(a):
    sizes, members, ids, _ = _split_table(a)
    for expert in range(a.EXPERTS):
        choices = (ids.flatten() == expert).nonzero()[:, 0]
        members[expert, : len(choices)], sizes[expert] = choices, len(choices)


def multiply_by_experts(a, weights, choices_per_row):
    """Yield each expert's choices, and their product with its matrix."""
    sizes, members, _, _ = _split_table(a)
    for weight, row, size in zip(weights, members, sizes, strict=True):
        choices = row[:size].long()
        yield choices, a.x_ptr[choices // choices_per_row].float() @ weight.float().t()


@stands_in("out_ptr")
def _expert_matmul_kernel(a):
    for choices, product in multiply_by_experts(a, a.weights_ptr, a.PER_ROW):
        gate, up = product.tensor_split([a.HEIGHT], 1)
        a.out_ptr[choices] = (silu(gate) * up if a.GATED else product).to(a.out_ptr.dtype)


@stands_in("out_ptr")
def _combine_kernel(a):
    total = (a.results_ptr.view(-1, a.TOP_K, a.SIZE) * _split_table(a)[3][:, :, None]).sum(1)
    if a.shared_ptr is not None:
        logit = a.logits_ptr[:, -1:].float()
        total += (logit + logit * 0).sigmoid() * a.shared_ptr
    a.out_ptr.copy_(total)

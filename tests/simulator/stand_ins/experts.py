import torch
from torch.nn.functional import silu

from tests.simulator.stand_ins import stands_in


def _rows(tensor, offset, dtype, width):
    """View a tensor, from `offset` on, as rows of another type."""
    elements = tensor.flatten()[offset:].view(dtype)
    return elements[: len(elements) // width * width].view(-1, width)


def _members(a):
    """Return each expert's number of choices, and the choices."""
    sizes, members, _ = a.table_ptr.tensor_split([a.EXPERTS, a.EXPERTS * (1 + a.tokens)])
    return sizes, members.view(a.EXPERTS, -1)


def _topk(a):
    """Return each token's experts and their weights."""
    rows = _rows(a.table_ptr, a.EXPERTS * (1 + a.tokens), torch.int32, a.TOP_K)
    return rows[: a.tokens], rows[a.tokens : 2 * a.tokens].view(torch.float32)


@stands_in("table_ptr")
def _route_kernel(a):
    ids, weights = _topk(a)
    logits = a.logits_ptr[:, : a.EXPERTS].float()
    shares, chosen = (logits + logits * 0).softmax(1).topk(a.TOP_K)
    ids.copy_(chosen)
    weights.copy_(shares / shares.sum(1, True) if a.RENORMALIZE else shares)


@stands_in("table_ptr")
def _group_kernel(a):
    (sizes, members), (ids, _) = _members(a), _topk(a)
    for expert in range(a.EXPERTS):
        choices = (ids.flatten() == expert).nonzero()[:, 0]
        members[expert, : len(choices)], sizes[expert] = choices, len(choices)


def multiply_by_experts(a, x, weights, choices_per_row):
    """Yield each expert's choices, and their product with its matrix."""
    for weight, size, members in zip(weights, *_members(a), strict=True):
        choices = members[:size].long()
        yield choices, x[choices // choices_per_row].float() @ weight.float().t()


@stands_in("table_ptr")
def _expert_matmul_kernel(a):
    x = _rows(a.x_ptr, a.x_offset, a.weights_ptr.dtype, a.WIDTH)
    out = _rows(a.table_ptr, a.out_offset, x.dtype, a.HEIGHT)
    for choices, product in multiply_by_experts(a, x, a.weights_ptr.chunk(a.EXPERTS), a.PER_ROW):
        gate, up = product.tensor_split([a.HEIGHT], 1)
        out[choices] = (silu(gate) * up if a.GATED else product).to(out.dtype)


@stands_in("out_ptr")
def _combine_kernel(a):
    results = _rows(a.results_ptr, a.offset, a.out_ptr.dtype, a.SIZE)[: a.tokens * a.TOP_K]
    total = (results.view(-1, a.TOP_K, a.SIZE) * _topk(a)[1][:, :, None]).sum(1)
    if a.shared_ptr is not None:
        logit = a.logits_ptr[:, -1:].float()
        total += (logit + logit * 0).sigmoid() * a.shared_ptr
    a.out_ptr.copy_(total)

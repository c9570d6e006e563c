from tests.simulator.stand_ins import stands_in


@stands_in("topk_ids_ptr", "topk_weights_ptr")
def _route_kernel(a):
    logits = a.logits_ptr[:, : a.EXPERTS].float()
    shares, chosen = (logits + logits * 0).softmax(1).topk(a.TOP_K)
    a.topk_ids_ptr.copy_(chosen)
    a.topk_weights_ptr.copy_(shares / shares.sum(1, True) if a.RENORMALIZE else shares)


@stands_in("members_ptr", "sizes_ptr")
def _group_kernel(a):
    for expert, members in enumerate(a.members_ptr):
        choices = (a.topk_ids_ptr.flatten() == expert).nonzero()[:, 0]
        members[: len(choices)], a.sizes_ptr[expert] = choices, len(choices)


@stands_in("out_ptr")
def _expert_matmul_kernel(a):
    for weight, members, size in zip(a.weights_ptr, a.members_ptr, a.sizes_ptr, strict=True):
        choices = members[:size].long()
        product = a.x_ptr[choices // a.PER_ROW].float() @ weight.float().t()
        a.out_ptr[choices] = product.to(a.out_ptr.dtype)


@stands_in("out_ptr")
def _combine_kernel(a):
    total = (a.results_ptr.view(-1, a.TOP_K, a.SIZE) * a.topk_weights_ptr[:, :, None]).sum(1)
    if a.shared_ptr is not None:
        logit = a.logits_ptr[:, -1:].float()
        total += (logit + logit * 0).sigmoid() * a.shared_ptr
    a.out_ptr.copy_(total)

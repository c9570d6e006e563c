from tests.simulator.stand_ins import stands_in


def _tokens(a, slot):
    """Return an adapter's rows whose tokens this rank has, and those tokens."""
    tokens = a.ids_ptr.long() - a.vocab_start
    rows = ((a.adapters_ptr == slot + 1) & (tokens >= 0) & (tokens < a.vocab_size)).nonzero()[:, 0]
    return rows, tokens[rows]


@stands_in("y_ptr")
def _add_embedding_kernel(a):
    for slot, (rank, *_) in enumerate(a.ranks_ptr.tolist()):
        rows, tokens = _tokens(a, slot)
        term = a.a_ptr[slot, 0, :rank, tokens].float().t() @ a.b_ptr[slot, :rank].float()
        a.y_ptr[rows] += term.to(a.y_ptr.dtype)


@stands_in("y_ptr")
def _replace_embedding_kernel(a):
    for slot in a.present_ptr.nonzero()[:, 0].tolist():
        rows, tokens = _tokens(a, slot)
        a.y_ptr[rows] = a.matrices_ptr[slot, tokens]


@stands_in("y_ptr")
def _replace_logits_kernel(a):
    for slot in a.present_ptr.nonzero()[:, 0].tolist():
        rows = (a.adapters_ptr == slot + 1).nonzero()[:, 0]
        a.y_ptr[rows] = (a.x_ptr[rows].float() @ a.matrices_ptr[slot].float().t()).to(a.y_ptr.dtype)

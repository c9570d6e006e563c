from tests.simulator.stand_ins import stands_in


def _adapted(a):
    """Yield (adapter slot, part, rows, rank) for each adapter and part that some row uses."""
    for slot, ranks in enumerate(a.ranks_ptr.tolist()):
        rows = (a.adapters_ptr == slot + 1).nonzero()[:, 0]
        yield from ((slot, part, rows, r) for part, r in enumerate(ranks) if r and len(rows))


@stands_in("xa_ptr")
def _shrink_kernel(a):
    for slot, part, rows, rank in _adapted(a):  # all in the first split
        a.xa_ptr[rows, part, 0, :rank] = (
            a.x_ptr[rows].float() @ a.a_ptr[slot, part, :rank].float().t()
        )


@stands_in("y_ptr")
def _expand_kernel(a):
    for slot, part, rows, rank in _adapted(a):
        columns = slice(*a.edges_ptr[part : part + 2].tolist())
        term = a.xa_ptr[rows, part, 0, :rank] @ a.b_ptr[slot, :rank, columns].float()
        a.y_ptr[rows, columns] += term.to(a.y_ptr.dtype)

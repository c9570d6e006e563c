from tests.simulator.stand_ins import stands_in


def _adapted(a):
    """Yield (entry in A and B, choices, rank) for each expert and adapter that a token uses."""
    sizes, members, _ = a.table_ptr.tensor_split([a.EXPERTS, a.EXPERTS * (1 + a.tokens)])
    for expert, size in enumerate(sizes.tolist()):
        choices = members.view(a.EXPERTS, -1)[expert, :size].long()
        slots = a.adapters_ptr[choices // a.TOP_K]
        for slot in set(slots.tolist()) - {0}:
            rank = int(a.ranks_ptr[slot - 1, 0])
            yield (slot - 1) * a.EXPERTS + expert, choices[slots == slot], rank


@stands_in("xa_ptr")
def _shrink_experts_kernel(a):
    for entry, choices, rank in _adapted(a):
        xa = a.x_ptr[choices // a.PER_ROW].float() @ a.a_ptr[entry, 0, :rank].float().t()
        a.xa_ptr[choices, :rank] = xa.to(a.xa_ptr.dtype)


@stands_in("y_ptr")
def _expand_experts_kernel(a):
    for entry, choices, rank in _adapted(a):
        term = a.xa_ptr[choices, :rank].float() @ a.b_ptr[entry, :rank].float()
        a.y_ptr[choices] += term.to(a.y_ptr.dtype)

import math

import torch

from tests.simulator.stand_ins import stands_in


def _attend(a, q, sequence):
    q = q.flatten(1)[:, : a.KV_HEADS * a.GROUP * a.HEAD_DIM].unflatten(1, (-1, a.HEAD_DIM))
    length = int(a.seq_lens_ptr[sequence])
    positions = torch.arange(length)
    slots = a.table_ptr[sequence, positions // a.PAGE_SIZE] * a.PAGE_SIZE + positions % a.PAGE_SIZE
    k, v = a.cache_ptr.index_select(0, slots).float().repeat_interleave(a.GROUP, 1).chunk(2, 1)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (a.SCALE * math.log(2))
    future = positions > positions[length - len(q) :, None]
    past = positions <= positions[length - len(q) :, None] - (a.WINDOW or length)
    weights = (scores + scores * 0).masked_fill(future | past, -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


@stands_in("partial_ptr", "lse_ptr")
def _decode_kernel(a):
    for sequence, q in enumerate(a.q_ptr[: len(a.seq_lens_ptr)]):
        a.partial_ptr[sequence, :, 0] = _attend(a, q[None], sequence)[0]  # all in the first split


@stands_in("out_ptr")
def _merge_kernel(a):
    a.out_ptr.flatten(1)[: len(a.partial_ptr)] = a.partial_ptr[:, :, 0].flatten(1)


@stands_in("out_ptr")
def _prefill_kernel(a):
    for sequence in range(len(a.seq_lens_ptr)):
        rows = slice(*a.starts_ptr[sequence : sequence + 2].tolist())
        a.out_ptr.flatten(1)[rows] = _attend(a, a.q_ptr[rows], sequence).flatten(1)

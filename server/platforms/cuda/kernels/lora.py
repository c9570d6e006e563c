"""y += x Aᵀ B, where each row takes A and B from its own adapter's slot: two launches a layer.

A program has a tile of rows and one slot, and ends at once unless some of those rows use that
slot. So rows need no sorting. Sizes are arguments, so one binary serves all of a model's layers.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.kernels import LoraWeights

_ROWS, _RANKS, _COLUMNS, _DEPTH = 32, 16, 256, 128  # a tile's sides
_SPLITS = 8  # of x's width, or a decode step would read each A through one multiprocessor


def add_lora(slots: Tensor, x: Tensor, y: Tensor, weights: LoraWeights) -> None:
    a, b, ranks, edges, host_edges = weights
    (count, parts, max_rank, width), rows = a.shape, len(x)
    row_tiles, rank_tiles = triton.cdiv(rows, _ROWS), triton.cdiv(max_rank, _RANKS)
    low = x.new_empty((rows, parts, _SPLITS, rank_tiles * _RANKS), dtype=torch.float32)
    sizes = rows, parts, ranks.shape[1]
    _shrink_kernel[row_tiles, count * parts, rank_tiles * _SPLITS](
        x.contiguous(), a, low, slots, ranks, *sizes, width,
        MAX_RANK=max_rank, SPLITS=_SPLITS, BLOCK_M=_ROWS, BLOCK_R=_RANKS, BLOCK_K=_DEPTH,
        num_warps=4, num_stages=3, enable_fp_fusion=True,
    )  # fmt: skip
    tallest = max(stop - start for start, stop in pairwise(host_edges))
    _expand_kernel[row_tiles, count * parts, triton.cdiv(tallest, _COLUMNS)](
        low, b, y, slots, ranks, edges, *sizes, b.shape[2], y.stride(0),
        MAX_RANK=max_rank, SPLITS=_SPLITS, BLOCK_M=_ROWS, BLOCK_R=_RANKS, BLOCK_N=_COLUMNS,
        ALIGN=16 if all(edge % 16 == 0 for edge in host_edges) else 1,
        num_warps=4, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots_ptr", "ranks_ptr", "count", "parts", "ranks_width"])
def _shrink_kernel(
    x_ptr, a_ptr, low_ptr, slots_ptr, ranks_ptr, count, parts, ranks_width, width,
    MAX_RANK: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One split's term of x Aᵀ. The next kernel adds the terms in order, with no atomics."""
    slot, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    first_rank, split = tl.program_id(2) // SPLITS * BLOCK_R, tl.program_id(2) % SPLITS
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_ours = tl.load(slots_ptr + rows, mask=rows < count, other=0) == slot + 1
    rank = tl.load(ranks_ptr + slot * ranks_width + part)
    if tl.max(is_ours.to(tl.int32), 0) * rank <= first_rank:
        return
    ranks, inner = first_rank + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + rows[:, None] * width
    a_ptrs = a_ptr + (tl.program_id(1).to(tl.int64) * MAX_RANK + ranks)[:, None] * width
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for first in range(0, width, SPLITS * BLOCK_K):
        at = (first + split * BLOCK_K + inner)[None, :]
        x = tl.load(x_ptrs + at, mask=is_ours[:, None] & (at < width), other=0.0)
        a = tl.load(a_ptrs + at, mask=(ranks < rank)[:, None] & (at < width), other=0.0)
        acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
    low_width = (MAX_RANK + BLOCK_R - 1) // BLOCK_R * BLOCK_R
    low_ptrs = low_ptr + ((rows * parts + part) * SPLITS + split)[:, None] * low_width
    tl.store(low_ptrs + ranks[None, :], acc, mask=is_ours[:, None])


@triton.jit(
    do_not_specialize=["slots_ptr", "ranks_ptr", "edges_ptr", "count", "parts", "ranks_width"]
)
def _expand_kernel(
    low_ptr, b_ptr, y_ptr, slots_ptr, ranks_ptr, edges_ptr, count, parts, ranks_width, height,
    y_stride, MAX_RANK: tl.constexpr, SPLITS: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    slot, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_ours = tl.load(slots_ptr + rows, mask=rows < count, other=0) == slot + 1
    rank = tl.load(ranks_ptr + slot * ranks_width + part)
    # The compiler makes wide loads only from edges that it knows to be aligned.
    start = tl.load(edges_ptr + part) // ALIGN * ALIGN + tl.program_id(2) * BLOCK_N
    stop = tl.load(edges_ptr + part + 1) // ALIGN * ALIGN
    if (tl.max(is_ours.to(tl.int32), 0) * rank == 0) | (start >= stop):
        return
    columns = (start + tl.arange(0, BLOCK_N))[None, :]
    low_width = (MAX_RANK + BLOCK_R - 1) // BLOCK_R * BLOCK_R
    low_ptrs = low_ptr + ((rows * parts + part) * SPLITS)[:, None] * low_width
    y_ptrs, in_y = y_ptr + rows[:, None] * y_stride + columns, is_ours[:, None] & (columns < stop)
    acc = tl.load(y_ptrs, mask=in_y, other=0.0).to(tl.float32)
    for first in range(0, MAX_RANK, BLOCK_R):
        if first < rank:
            ranks = first + tl.arange(0, BLOCK_R)
            low = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for split in tl.static_range(SPLITS):
                terms = low_ptrs + split * low_width + ranks[None, :]
                low += tl.load(terms, mask=is_ours[:, None], other=0.0)
            b_ptrs = b_ptr + (slot.to(tl.int64) * MAX_RANK + ranks)[:, None] * height + columns
            b = tl.load(b_ptrs, mask=(ranks < rank)[:, None] & (columns < stop), other=0.0)
            acc = tl.dot(low.to(b.dtype), b, acc, input_precision="ieee")
    tl.store(y_ptrs, acc, mask=in_y)

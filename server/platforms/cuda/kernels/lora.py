"""y += x Aᵀ B, where each row takes A and B from its adapter slot. Two launches per layer.

A program handles one tile of rows and one adapter slot, and exits at once if no row uses that
adapter. So rows need no sorting. Sizes are runtime arguments, so all layers share one binary.
"""

from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from server.core.kernels import LoraWeights, SavedMatrices
from server.platforms.cuda.kernels import cdiv, lora_vocabulary
from server.platforms.cuda.launch import kernel

_ROWS, _RANKS, _COLUMNS, _DEPTH = 32, 16, 256, 128  # tile sizes
_SPLITS = 8  # split K; otherwise a decode step would read each A on one multiprocessor


class TritonLora:
    def __init__(self, adapter_slots: Tensor) -> None:
        self._adapter_slots = adapter_slots

    def add(self, x: Tensor, y: Tensor, weights: LoraWeights[Tensor]) -> None:
        add_lora(self._adapter_slots, x, y, weights)

    def add_embedding(
        self, input_ids: Tensor, y: Tensor, weights: LoraWeights[Tensor], vocab_start: int
    ) -> None:
        lora_vocabulary.add_embedding(self._adapter_slots, input_ids, y, weights, vocab_start)

    def replace_embedding(
        self, input_ids: Tensor, y: Tensor, saved: SavedMatrices[Tensor], vocab_start: int
    ) -> None:
        lora_vocabulary.replace_embedding(self._adapter_slots, input_ids, y, saved, vocab_start)

    def replace_logits(self, x: Tensor, y: Tensor, saved: SavedMatrices[Tensor]) -> None:
        lora_vocabulary.replace_logits(self._adapter_slots, x, y, saved)


def add_lora(adapter_slots: Tensor, x: Tensor, y: Tensor, weights: LoraWeights[Tensor]) -> None:
    a, b, ranks, edges, host_edges = weights
    (num_adapters, parts, max_rank, width), rows = a.shape, len(x)
    row_tiles, rank_tiles = cdiv(rows, _ROWS), cdiv(max_rank, _RANKS)
    xa = x.new_empty((rows, parts, _SPLITS, rank_tiles * _RANKS), dtype=torch.float32)
    sizes = rows, parts, ranks.shape[1]
    _shrink_kernel[row_tiles, num_adapters * parts, rank_tiles * _SPLITS](
        x.contiguous(), a, xa, adapter_slots, ranks, *sizes, width,
        MAX_RANK=max_rank, SPLITS=_SPLITS, BLOCK_M=_ROWS, BLOCK_R=_RANKS, BLOCK_K=_DEPTH,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    max_height = max(stop - start for start, stop in pairwise(host_edges))
    _expand_kernel[row_tiles, num_adapters * parts, cdiv(max_height, _COLUMNS)](
        xa, b, y, adapter_slots, ranks, edges, *sizes, b.shape[2], y.stride(0),
        MAX_RANK=max_rank, SPLITS=_SPLITS, BLOCK_M=_ROWS, BLOCK_R=_RANKS, BLOCK_N=_COLUMNS,
        ALIGN=16 if all(edge % 16 == 0 for edge in host_edges) else 1,
        num_warps=4, num_stages=1,
    )  # fmt: skip


@kernel(do_not_specialize=["adapters_ptr", "ranks_ptr", "tokens", "parts", "ranks_width"])
def _shrink_kernel(
    x_ptr, a_ptr, xa_ptr, adapters_ptr, ranks_ptr, tokens, parts, ranks_width, width,
    MAX_RANK: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one K split of x Aᵀ. The expand kernel adds the splits in order, with no atomics."""
    adapter, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    first_rank, split = tl.program_id(2) // SPLITS * BLOCK_R, tl.program_id(2) % SPLITS
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_active = tl.load(adapters_ptr + rows, mask=rows < tokens, other=0) == adapter + 1
    rank = tl.load(ranks_ptr + adapter * ranks_width + part)
    if tl.max(is_active.to(tl.int32), 0) * rank <= first_rank:
        return
    ranks, inner = first_rank + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + rows[:, None] * width
    a_ptrs = a_ptr + (tl.program_id(1).to(tl.int64) * MAX_RANK + ranks)[:, None] * width
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for first in range(0, width, SPLITS * BLOCK_K):
        k = (first + split * BLOCK_K + inner)[None, :]
        x = tl.load(x_ptrs + k, mask=is_active[:, None] & (k < width), other=0.0)
        a = tl.load(a_ptrs + k, mask=(ranks < rank)[:, None] & (k < width), other=0.0)
        acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
    xa_width = (MAX_RANK + BLOCK_R - 1) // BLOCK_R * BLOCK_R
    xa_ptrs = xa_ptr + ((rows * parts + part) * SPLITS + split)[:, None] * xa_width
    tl.store(xa_ptrs + ranks[None, :], acc, mask=is_active[:, None])


@kernel(
    do_not_specialize=["adapters_ptr", "ranks_ptr", "edges_ptr", "tokens", "parts", "ranks_width"]
)
def _expand_kernel(
    xa_ptr, b_ptr, y_ptr, adapters_ptr, ranks_ptr, edges_ptr, tokens, parts, ranks_width, height,
    y_stride, MAX_RANK: tl.constexpr, SPLITS: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    adapter, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_active = tl.load(adapters_ptr + rows, mask=rows < tokens, other=0) == adapter + 1
    rank = tl.load(ranks_ptr + adapter * ranks_width + part)
    # The compiler vectorizes loads only if it knows that the edges are aligned.
    start = tl.load(edges_ptr + part) // ALIGN * ALIGN + tl.program_id(2) * BLOCK_N
    stop = tl.load(edges_ptr + part + 1) // ALIGN * ALIGN
    if (tl.max(is_active.to(tl.int32), 0) * rank == 0) | (start >= stop):
        return
    columns = (start + tl.arange(0, BLOCK_N))[None, :]
    xa_width = (MAX_RANK + BLOCK_R - 1) // BLOCK_R * BLOCK_R
    xa_ptrs = xa_ptr + ((rows * parts + part) * SPLITS)[:, None] * xa_width
    y_ptrs, in_y = y_ptr + rows[:, None] * y_stride + columns, is_active[:, None] & (columns < stop)
    acc = tl.load(y_ptrs, mask=in_y, other=0.0).to(tl.float32)
    for first in range(0, MAX_RANK, BLOCK_R):
        if first < rank:
            ranks = first + tl.arange(0, BLOCK_R)
            xa = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for split in tl.static_range(SPLITS):
                terms = xa_ptrs + split * xa_width + ranks[None, :]
                xa += tl.load(terms, mask=is_active[:, None], other=0.0)
            b_ptrs = b_ptr + (adapter.to(tl.int64) * MAX_RANK + ranks)[:, None] * height + columns
            b = tl.load(b_ptrs, mask=(ranks < rank)[:, None] & (columns < stop), other=0.0)
            acc = tl.dot(xa.to(b.dtype), b, acc, input_precision="ieee")
    tl.store(y_ptrs, acc, mask=in_y)

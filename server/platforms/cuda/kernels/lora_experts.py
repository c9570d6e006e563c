"""y += x Aᵀ B for routed experts, where A and B belong to a choice's expert and adapter slot.

A program handles one tile of an expert's choices and one adapter slot, and exits at once if none of
those choices uses that adapter. `TritonExperts` calls this after each of its two matmuls.
"""

import triton
import triton.language as tl
from torch import Tensor

from server.core.kernels import LoraWeights
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.kernels.experts import Routing, expert_rows
from server.platforms.cuda.launch import kernel

_ROWS, _RANKS, _COLUMNS, _DEPTH = 16, 16, 256, 128  # tile sizes
_STEP_ARGUMENTS = ["adapters_ptr", "ranks_ptr", "tokens", "ranks_width"]


def add_expert_lora(
    adapter_slots: Tensor, routing: Routing, x: Tensor, y: Tensor, weights: LoraWeights[Tensor]
) -> None:
    """`y` has a row for each choice. `x` has one for each choice, or for each token."""
    a, b, ranks, _, _ = weights
    (entries, _, max_rank, width), (num_adapters, ranks_width) = a.shape, ranks.shape
    experts, height = entries // num_adapters, b.shape[2]
    tiles, xa = routing.tiles(experts, _ROWS), x.new_empty((routing.choices, max_rank))
    step = routing.table, adapter_slots, ranks, routing.tokens, ranks_width
    constants = {
        "EXPERTS": experts, "TOP_K": routing.choices // routing.tokens, "MAX_RANK": max_rank,
        "BLOCK_E": next_power_of_2(experts), "BLOCK_M": _ROWS, "BLOCK_R": _RANKS, "num_warps": 4,
    }  # fmt: skip
    _shrink_experts_kernel[tiles, num_adapters, cdiv(max_rank, _RANKS)](
        x, a, xa, *step, width, PER_ROW=routing.choices // len(x), BLOCK_K=_DEPTH, num_stages=3,
        **constants,
    )  # fmt: skip
    _expand_experts_kernel[tiles, num_adapters, cdiv(height, _COLUMNS)](
        xa, b, y, *step, height, BLOCK_N=_COLUMNS, num_stages=1, **constants
    )


@triton.jit
def _adapted_choices(
    table_ptr, adapters_ptr, ranks_ptr, tokens, ranks_width,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Return the program's entry in A and B, its choices, which use its adapter, and the rank.

    The rank is 0 if the program has nothing to do.
    """
    tile, adapter = tl.program_id(0), tl.program_id(1)
    expert, choices, has_row = expert_rows(table_ptr, tile, tokens, EXPERTS, BLOCK_E, BLOCK_M)
    is_active = tl.load(adapters_ptr + choices // TOP_K, mask=has_row, other=0) == adapter + 1
    rank = tl.load(ranks_ptr + adapter * ranks_width) * tl.max(is_active.to(tl.int32), 0)
    return adapter * EXPERTS + expert, choices.to(tl.int64)[:, None], is_active[:, None], rank


@kernel(do_not_specialize=_STEP_ARGUMENTS)
def _shrink_experts_kernel(
    x_ptr, a_ptr, xa_ptr, table_ptr, adapters_ptr, ranks_ptr, tokens, ranks_width, width,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PER_ROW: tl.constexpr, MAX_RANK: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    entry, choices, is_active, rank = _adapted_choices(
        table_ptr, adapters_ptr, ranks_ptr, tokens, ranks_width, EXPERTS, TOP_K, BLOCK_E, BLOCK_M
    )
    if rank <= tl.program_id(2) * BLOCK_R:
        return
    ranks, inner = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + choices // PER_ROW * width
    a_ptrs = a_ptr + (entry * MAX_RANK + ranks)[:, None] * width
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for first in range(0, width, BLOCK_K):
        k = (first + inner)[None, :]
        x = tl.load(x_ptrs + k, mask=is_active & (k < width), other=0.0)
        a = tl.load(a_ptrs + k, mask=(ranks < rank)[:, None] & (k < width), other=0.0)
        acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
    xa_ptrs = xa_ptr + choices * MAX_RANK + ranks[None, :]
    tl.store(xa_ptrs, acc, mask=is_active & (ranks < rank)[None, :])


@kernel(do_not_specialize=_STEP_ARGUMENTS)
def _expand_experts_kernel(
    xa_ptr, b_ptr, y_ptr, table_ptr, adapters_ptr, ranks_ptr, tokens, ranks_width, height,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, MAX_RANK: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    entry, choices, is_active, rank = _adapted_choices(
        table_ptr, adapters_ptr, ranks_ptr, tokens, ranks_width, EXPERTS, TOP_K, BLOCK_E, BLOCK_M
    )
    if rank == 0:
        return
    columns = (tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    y_ptrs, in_y = y_ptr + choices * height + columns, is_active & (columns < height)
    acc = tl.load(y_ptrs, mask=in_y, other=0.0).to(tl.float32)
    for first in range(0, MAX_RANK, BLOCK_R):
        if first < rank:
            ranks = first + tl.arange(0, BLOCK_R)
            xa_ptrs = xa_ptr + choices * MAX_RANK + ranks[None, :]
            xa = tl.load(xa_ptrs, mask=is_active & (ranks < rank)[None, :], other=0.0)
            b_ptrs = b_ptr + (entry * MAX_RANK + ranks)[:, None] * height + columns
            b = tl.load(b_ptrs, mask=(ranks < rank)[:, None] & (columns < height), other=0.0)
            acc = tl.dot(xa, b, acc, input_precision="ieee")
    tl.store(y_ptrs, acc, mask=in_y)

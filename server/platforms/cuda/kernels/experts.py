"""A mixture of experts with no read-back: route, group by expert, multiply, and combine.

Each of T tokens makes K choices among E experts, and choice `t * K + k` is one row of the results.
A token's choices are distinct even if its logits are NaN, so no expert has more than T rows.
"""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.config import ExpertsConfig
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.kernels.fused import silu_mul
from server.platforms.cuda.launch import kernel

_GROUP_BLOCK = 1024
_COMBINE_BLOCK = 1024


class Routing(NamedTuple):
    members: Tensor  # [E, T]: each expert's choices
    sizes: Tensor  # [E]: how many choices each expert has
    choices: int  # T * K


class GroupedMatmul(Protocol):
    def matmul(self, x: Tensor, routing: Routing) -> Tensor:
        """Multiply each choice by its expert's matrix. `x` has a row per token or per choice."""


class TritonExperts:
    def __init__(self, config: ExpertsConfig, gate_up: GroupedMatmul, down: GroupedMatmul) -> None:
        self._config, self.gate_up, self.down = config, gate_up, down

    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        count, top_k = self._config.count, self._config.top_k
        (tokens, hidden), logits = x.shape, logits.contiguous()
        topk_ids = x.new_empty((tokens, top_k), dtype=torch.int32)
        topk_weights = x.new_empty((tokens, top_k), dtype=torch.float32)
        _route_kernel[(tokens,)](
            logits, topk_ids, topk_weights, EXPERTS=count, WIDTH=logits.shape[1], TOP_K=top_k,
            RENORMALIZE=self._config.normalizes, BLOCK_E=next_power_of_2(count),
            BLOCK_K=next_power_of_2(top_k), num_warps=1,
        )  # fmt: skip
        members, sizes = topk_ids.new_empty((count, tokens)), topk_ids.new_empty(count)
        routing = Routing(members, sizes, tokens * top_k)
        _group_kernel[(count,)](
            topk_ids, members, sizes, tokens, TOP_K=top_k, BLOCK=_GROUP_BLOCK,
            num_warps=4,
        )  # fmt: skip
        inner = silu_mul(self.gate_up.matmul(x, routing))
        results, out = self.down.matmul(inner, routing), x.new_empty(x.shape)
        _combine_kernel[tokens, cdiv(hidden, _COMBINE_BLOCK)](
            results, topk_weights, shared, logits, out, EXPERTS=count, TOP_K=top_k, SIZE=hidden,
            BLOCK=_COMBINE_BLOCK, num_warps=4,
        )  # fmt: skip
        return out


class ExpertWeight(NamedTuple):
    stack: Tensor  # [E, height, width]

    def matmul(self, x: Tensor, routing: Routing) -> Tensor:
        (count, height, width), (members, sizes, choices) = self.stack.shape, routing
        # One tile size serves every batch: with 64 rows, decode is still memory-bound.
        rows, side = (16, 32) if x.dtype == torch.float32 else (64, 64)
        tiles = min(choices, choices // rows + count)  # each expert's last tile may be partial
        out = x.new_empty((choices, height))
        _expert_matmul_kernel[(tiles * cdiv(height, side),)](
            x.contiguous(), self.stack, members, sizes, out, members.shape[1],
            EXPERTS=count, HEIGHT=height, WIDTH=width, PER_ROW=choices // len(x),
            BLOCK_E=next_power_of_2(count), BLOCK_M=rows, BLOCK_N=side, BLOCK_K=side,
            num_warps=4, num_stages=4,
        )  # fmt: skip
        return out


@kernel
def _route_kernel(
    logits_ptr, topk_ids_ptr, topk_weights_ptr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    experts, ranks = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    valid = experts < EXPERTS
    logits = tl.load(logits_ptr + token * WIDTH + experts, mask=valid, other=0.0).to(tl.float32)
    # Turn an infinite logit into NaN, so that it cannot look like an unlikely expert.
    logits = tl.where(valid, logits + logits * 0.0, float("-inf"))
    probs = tl.exp(logits - tl.max(logits, 0))
    total = tl.sum(probs, 0)
    probs = tl.where(valid, tl.where(probs >= 0.0, probs, 0.0), -1.0)  # replace NaN with 0
    topk_ids, topk_weights = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for rank in range(TOP_K):
        best = tl.max(probs, 0)
        expert = tl.min(tl.where(probs == best, experts, BLOCK_E), 0)
        topk_ids = tl.where(ranks == rank, expert, topk_ids)
        topk_weights = tl.where(ranks == rank, best, topk_weights)
        probs = tl.where(experts == expert, -1.0, probs)
    if RENORMALIZE:
        total = tl.sum(topk_weights, 0) + total * 0.0
    tl.store(topk_ids_ptr + token * TOP_K + ranks, topk_ids, mask=ranks < TOP_K)
    tl.store(topk_weights_ptr + token * TOP_K + ranks, topk_weights / total, mask=ranks < TOP_K)


@kernel(do_not_specialize=["tokens"])
def _group_kernel(
    topk_ids_ptr, members_ptr, sizes_ptr, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """List the choices that selected one expert."""
    expert = tl.program_id(0)
    size = 0
    for first in range(0, tokens * TOP_K, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        matches = tl.load(topk_ids_ptr + choices, mask=choices < tokens * TOP_K, other=-1) == expert
        positions = size + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(members_ptr + expert.to(tl.int64) * tokens + positions, choices, mask=matches)
        size += tl.sum(matches.to(tl.int32), 0)
    tl.store(sizes_ptr + expert, size)


@triton.jit
def expert_tile(
    sizes_ptr, tile, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Return a row tile's expert, and the indices of its rows among that expert's choices.

    Row tiles are numbered consecutively across the experts, so an expert with no rows has no tile.
    """
    experts = tl.arange(0, BLOCK_E)
    sizes = tl.load(sizes_ptr + experts, mask=experts < EXPERTS, other=0)
    tiles = (sizes + BLOCK_M - 1) // BLOCK_M
    is_before = tl.cumsum(tiles, 0) <= tile
    indices = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    return tl.sum(is_before.to(tl.int32), 0).to(tl.int64), indices


@kernel(do_not_specialize=["tokens"])
def _expert_matmul_kernel(
    x_ptr, weights_ptr, members_ptr, sizes_ptr, out_ptr, tokens,
    EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PER_ROW: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # An expert's programs are adjacent, so that they share its weights in L2.
    tiles_n = (HEIGHT + BLOCK_N - 1) // BLOCK_N
    tile, column_tile = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n
    expert, indices = expert_tile(sizes_ptr, tile, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    has_row = indices < tl.load(sizes_ptr + expert)
    choices = tl.load(members_ptr + expert * tokens + indices, mask=has_row, other=0).to(tl.int64)
    columns, inner = column_tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    has_column = columns < HEIGHT

    x_ptrs = x_ptr + (choices // PER_ROW)[:, None] * WIDTH + inner[None, :]
    w_ptrs = weights_ptr + (expert * HEIGHT + columns)[:, None] * WIDTH + inner[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        inside = (first + inner < WIDTH)[None, :]
        x = tl.load(x_ptrs + first, mask=has_row[:, None] & inside, other=0.0)
        w = tl.load(w_ptrs + first, mask=has_column[:, None] & inside, other=0.0)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    out_ptrs = out_ptr + choices[:, None] * HEIGHT + columns[None, :]
    tl.store(out_ptrs, acc, mask=has_row[:, None] & has_column[None, :])


@kernel
def _combine_kernel(
    results_ptr, topk_weights_ptr, shared_ptr, logits_ptr, out_ptr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < SIZE
    total = tl.zeros([BLOCK], tl.float32)
    if shared_ptr is not None:
        logit = tl.load(logits_ptr + token * (EXPERTS + 1) + EXPERTS).to(tl.float32)
        shared = tl.load(shared_ptr + token * SIZE + columns, mask=mask, other=0.0)
        total += shared.to(tl.float32) / (1.0 + tl.exp(logit * 0.0 - logit))
    for rank in range(TOP_K):
        choice = token * TOP_K + rank
        result = tl.load(results_ptr + choice * SIZE + columns, mask=mask, other=0.0)
        total += tl.load(topk_weights_ptr + choice) * result.to(tl.float32)
    tl.store(out_ptr + token * SIZE + columns, total, mask=mask)

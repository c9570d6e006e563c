"""From logits to tokens in two launches, with no sort. `TritonSelector` calls this.

The first kernel spreads each row over many programs, and reduces every *group* of neighbouring
tokens to its highest logit and its mass. The second has one program for each row. From those
summaries it knows which groups can hold a token that it may sample, and it reads only these.

A *weight* is a token's unnormalized probability, and the most likely token has weight 1. Top-k,
top-p and min-p each keep the weights that reach a cutoff, which a bisection finds.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.protocol import Sampling
from server.core.sampler import MIN_WEIGHT, is_greedy
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.launch import kernel


class Tile(NamedTuple):
    groups: int  # how many a program reads at once
    warps: int


TILES = {"summarize": Tile(32, 4), "select": Tile(64, 16)}
GROUP_SIZE = 64
_MIN_WEIGHT = tl.constexpr(MIN_WEIGHT)
_FIRST_CANDIDATES = tl.constexpr(32)  # the groups in which top-p looks first


class RowSettings(NamedTuple):
    """The float64 values that the kernels read for each row."""

    scale: float  # turns a difference of logits into a power of two
    min_weight: float
    top_p: float
    top_k: int  # 0 for all tokens, and 1 for greedy
    uniform: float = 1.0


_NUM_SETTINGS = tl.constexpr(len(RowSettings._fields))


def row_settings(sampling: Sampling, vocab_size: int) -> RowSettings:
    if is_greedy(sampling):
        return RowSettings(1.0, MIN_WEIGHT, 1.0, 1)
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    scale = math.log2(math.e) / sampling.temperature
    return RowSettings(scale, max(sampling.min_p, MIN_WEIGHT), sampling.top_p, top_k)


def select_tokens(logits: Tensor, settings: Tensor | None, masks: Tensor | None) -> Tensor:
    """Return each row's token, or -1 if its float32 logits are not all finite.

    `settings` has a `RowSettings` for each row, or is None if all are greedy. `masks` is int32. It
    begins with the offset of each row's bits within it, or 0 for a row with no mask. Masked logits
    are overwritten.
    """
    logits = logits.contiguous()
    rows, vocab_size = logits.shape
    summarize, select = TILES["summarize"], TILES["select"]
    groups = cdiv(vocab_size, GROUP_SIZE)
    padded = next_power_of_2(groups)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    scratch = logits.new_empty((rows, 3 * padded))  # the peaks, the masses and the candidates
    # An absent input is replaced by any tensor of its type, since None would be another variant.
    has_settings, has_masks = int(settings is not None), int(masks is not None)
    if settings is None:
        settings = logits.new_empty(1, dtype=torch.float64)
    _summarize_kernel[cdiv(groups, summarize.groups), rows](
        logits, scratch, settings, tokens if masks is None else masks, vocab_size, has_settings,
        has_masks, GROUP=GROUP_SIZE, GROUPS=padded, TILE=min(summarize.groups, padded),
        num_warps=summarize.warps,
    )  # fmt: skip
    _select_kernel[(rows,)](
        logits, scratch, settings, tokens, vocab_size, has_settings, GROUP=GROUP_SIZE,
        GROUPS=padded, TILE=min(select.groups, padded), num_warps=select.warps,
        maxnreg=128,  # without a limit, ptxas may aim for 64 registers and spill
    )  # fmt: skip
    return tokens


@triton.jit
def _weigh(logits, highest, scale):
    """Turn logits into weights. Masked tokens get 0, even where the arithmetic gives NaN."""
    weights = tl.exp2((logits - highest) * scale)
    return tl.where(weights >= _MIN_WEIGHT, weights, 0.0)


@kernel(do_not_specialize=["settings_ptr", "masks_ptr", "has_settings", "has_masks"])
def _summarize_kernel(
    logits_ptr, scratch_ptr, settings_ptr, masks_ptr, vocab_size, has_settings, has_masks,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Store each group's peak, and its mass relative to that. NaN marks a logit not finite."""
    row, groups = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    pointers, is_token = logits_ptr + row * vocab_size + tokens, tokens < vocab_size
    logits = tl.load(pointers, mask=is_token, other=0.0)
    scale = tl.load(settings_ptr + row * _NUM_SETTINGS, mask=has_settings != 0, other=1.0)
    mask_offset = tl.load(masks_ptr + row, mask=has_masks != 0, other=0)
    nan_or_zero = logits * 0.0
    logits = tl.where(is_token, logits, -float("inf"))
    if mask_offset != 0:
        # Loading a word for each token would change the layout of the whole tile.
        words = tl.zeros([TILE, GROUP], tl.int32)
        for part in tl.static_range(GROUP // 32):
            indices = groups * (GROUP // 32) + part
            word = tl.load(masks_ptr + mask_offset + indices, mask=indices * 32 < vocab_size)
            words = tl.where(tokens // 32 == indices[:, None], word[:, None], words)
        logits = tl.where((words >> tokens % 32) & 1 != 0, logits, -float("inf"))
        tl.debug_barrier()  # in a small tile, several threads load the same logit
        tl.store(pointers, logits, mask=is_token)
    peaks = tl.max(logits, 1)
    masses = tl.sum(_weigh(logits, peaks[:, None], scale.to(tl.float32)) + nan_or_zero, 1)
    tl.store(scratch_ptr + row * (3 * GROUPS) + groups, peaks)
    tl.store(scratch_ptr + row * (3 * GROUPS) + GROUPS + groups, masses)


@triton.jit
def _midpoint(low, high):
    """Return a float in (low, high]. Positive floats are ordered like their bits."""
    bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _list_candidates(candidates_ptr, peaks, lowest, wanted, GROUPS: tl.constexpr):
    """List at least `wanted` groups, if so many reach `lowest`. Return a floor and their count.

    Every weight that reaches the floor is in a listed group.
    """
    floor, high = lowest, tl.full([], 1.0, tl.float32)
    count = tl.sum((peaks >= floor).to(tl.int32), 0)
    while (count > 2 * wanted) & (floor < high):
        pivot = _midpoint(floor, high)
        above = tl.sum((peaks >= pivot).to(tl.int32), 0)
        if above >= wanted:
            floor, count = pivot, above
        else:
            high = (pivot.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
    is_listed = peaks >= floor
    positions = tl.cumsum(is_listed.to(tl.int32), 0) - 1
    tl.store(candidates_ptr + positions, tl.arange(0, GROUPS), mask=is_listed)
    tl.debug_barrier()
    return floor, count


@triton.jit
def _load_candidates(row, first, count, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Return a tile of the listed groups, and their weights."""
    logits_ptr, candidates_ptr, vocab_size, highest, scale = row
    positions = first + tl.arange(0, TILE)
    groups = tl.load(candidates_ptr + positions, mask=positions < count, other=-1)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    is_token = (groups[:, None] >= 0) & (tokens < vocab_size)
    logits = tl.load(logits_ptr + tokens, mask=is_token, other=-float("inf"))
    return groups, _weigh(logits, highest, scale)


@triton.jit
def _measure(
    row, count, pivot, target, BY_MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
):
    """Return the number or the mass of the weights that reach `pivot`, and a neighbouring weight.

    The neighbour is the lowest of those weights if they reach `target`, or else the next lower one.
    """
    totals, below = tl.zeros([TILE, GROUP], tl.float32), tl.zeros([TILE, GROUP], tl.float32)
    above = tl.full([TILE, GROUP], 1.0, tl.float32)
    for first in range(0, count, TILE):
        _, weights = _load_candidates(row, first, count, GROUP, TILE)
        reaches = weights >= pivot
        totals += tl.where(reaches, weights if BY_MASS else 1.0, 0.0)
        above = tl.where(reaches, tl.minimum(above, weights), above)
        below = tl.where(reaches, below, tl.maximum(below, weights))
    total = tl.sum(totals)
    return total, tl.abs(tl.max(tl.where(total >= target, -above, below)))


@triton.jit
def _raise_cutoff(
    row, count, cutoff, target, BY_MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
):
    """Raise `cutoff` to the lowest weight that is needed to reach `target`.

    Each step moves a bound to a weight that occurs. Logits that were computed in 16 bits have few
    distinct values, so they take few steps.
    """
    high = tl.full([], 1.0, tl.float32)
    while cutoff < high:
        pivot = _midpoint(cutoff, high)
        total, neighbour = _measure(row, count, pivot, target, BY_MASS, GROUP, TILE)
        if total >= target:
            cutoff = neighbour
        else:
            high = neighbour
    return cutoff


@triton.jit
def _find_cutoff(
    row, peaks, mass, min_weight, top_p, top_k,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Apply top-k, top-p and min-p in turn. Return the cutoff and the number of listed groups."""
    candidates_ptr, target = row[1], top_p * mass
    # Top-p takes a share of all the top k, including those that min-p drops.
    lowest = tl.where(top_k > 0, _MIN_WEIGHT, min_weight)
    wanted = tl.where(top_k > 0, top_k, tl.where(top_p < 1, _FIRST_CANDIDATES, GROUPS))
    cutoff, count, is_short = lowest, 0, True
    while is_short:
        cutoff, count = _list_candidates(candidates_ptr, peaks, lowest, wanted, GROUPS)
        is_short = (top_k == 0) & (cutoff > lowest)  # k groups hold at least k tokens
        if is_short:
            is_short = _measure(row, count, cutoff, target, True, GROUP, TILE)[0] < target
        wanted *= 8
    if top_k > 0:
        cutoff = _raise_cutoff(row, count, cutoff, top_k.to(tl.float32), False, GROUP, TILE)
    if top_p < 1:
        if top_k > 0:
            target = top_p * _measure(row, count, cutoff, target, True, GROUP, TILE)[0]
        cutoff = _raise_cutoff(row, count, cutoff, target, True, GROUP, TILE)
    return tl.maximum(cutoff, min_weight), count


@triton.jit
def _invert(weights, uniform, SIZE: tl.constexpr):
    """Invert the cumulative distribution. Return the index, and `uniform`'s share of its weight."""
    indices, weights = tl.arange(0, SIZE), weights.to(tl.float64)
    # A parallel sum can rise by rounding where the weight is zero, so those sums are left out.
    cumulative = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    target = uniform * tl.max(cumulative, 0)
    index = tl.min(tl.where(cumulative >= target, indices, SIZE - 1), 0)
    share = tl.sum(tl.where(indices == index, (target - cumulative), 0.0), 0)
    share = 1 + share / tl.sum(tl.where(indices == index, weights, 0.0), 0)
    return index, tl.maximum(share, 0.0)


@kernel(do_not_specialize=["settings_ptr", "has_settings"])
def _select_kernel(
    logits_ptr, scratch_ptr, settings_ptr, tokens_ptr, vocab_size, has_settings,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    number, groups, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS), tl.arange(0, GROUP)
    logits_ptr += number * vocab_size
    settings_ptr += number * _NUM_SETTINGS
    peaks_ptr = scratch_ptr + number * (3 * GROUPS)
    masses_ptr, is_group = peaks_ptr + GROUPS, groups * GROUP < vocab_size
    peaks = tl.load(peaks_ptr + groups, mask=is_group, other=-float("inf"))
    masses = tl.load(masses_ptr + groups, mask=is_group, other=0.0)
    top_k = tl.load(settings_ptr + 3, mask=has_settings != 0, other=1.0).to(tl.int32)
    highest = tl.max(tl.where(masses >= 0, peaks, float("inf")), 0)
    if highest == float("inf"):
        token = -1
    elif (top_k == 1) | (highest == -float("inf")):
        tokens = tl.min(tl.where(peaks == highest, groups, GROUPS), 0) * GROUP + lanes
        logits = tl.load(logits_ptr + tokens, mask=tokens < vocab_size, other=-float("inf"))
        token = tl.min(tl.where(logits == highest, tokens, vocab_size - 1), 0)
    else:
        scale, cutoff = tl.load(settings_ptr).to(tl.float32), tl.load(settings_ptr + 1)
        cutoff, top_p = cutoff.to(tl.float32), tl.load(settings_ptr + 2).to(tl.float32)
        peaks = _weigh(peaks, highest, scale)
        masses *= peaks
        if (top_k > 0) | (top_p < 1) | (cutoff > 2 * _MIN_WEIGHT):
            candidates_ptr = (masses_ptr + GROUPS).to(tl.pointer_type(tl.int32))
            row = logits_ptr, candidates_ptr, vocab_size, highest, scale
            cutoff, count = _find_cutoff(
                row, peaks, tl.sum(masses, 0), cutoff, top_p, top_k, GROUP, GROUPS, TILE
            )
            for first in range(0, count, TILE):
                listed, weights = _load_candidates(row, first, count, GROUP, TILE)
                kept = tl.sum(tl.where(weights >= cutoff, weights, 0.0), 1)
                tl.store(masses_ptr + listed, kept, mask=listed >= 0)
            tl.debug_barrier()
            masses = tl.load(masses_ptr + groups, mask=peaks >= cutoff, other=0.0)
        group, share = _invert(masses, tl.load(settings_ptr + 4), GROUPS)
        tokens = group * GROUP + lanes
        logits = tl.load(logits_ptr + tokens, mask=tokens < vocab_size, other=-float("inf"))
        in_group = _weigh(logits, highest, scale)
        lane, _ = _invert(tl.where(in_group >= cutoff, in_group, 0.0), share, GROUP)
        token = tl.minimum(group * GROUP + lane, vocab_size - 1)
    tl.store(tokens_ptr + number, token)

"""Causal attention over the paged KV cache, with FlashAttention's online softmax.

`page_table` is int32 [B, W]. `seq_lens` is int32 [B], counts this step's tokens too, and is at
least 1. KV slots and pages past a sequence's length are never read, so they may hold anything. The
query heads of one KV head are rows of one tile, so they share each read of its keys and values. A
`window` limits how many tokens a query sees, and tiles before the window are not read.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.config import PAGE_SIZE
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.launch import kernel

_MIN_DOT = 16  # the smallest side of a tile that tl.dot takes
_MIN_SPLITS = 4  # so that one long context does not delay a large batch
_MAX_SPLITS = 64
_LARGE_SHARED_MEMORY = {(8, 0), (9, 0), (10, 0), (10, 3)}  # other GPUs allow 99 KiB per block


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs: int  # split the keys until a launch has about this many


class PrefillTiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# The keys come from `Heads.kind`. Triton divides the stages between the page lookup and the loads
# that depend on it. With fewer than five, each iteration waits for all of its copies.
DECODE_TILES = {
    "narrow": DecodeTiles(keys=64, warps=4, stages=5, programs=512),
    "wide": DecodeTiles(keys=32, warps=4, stages=5, programs=512),
    "float32": DecodeTiles(keys=16, warps=4, stages=5, programs=512),
}
PREFILL_TILES = {
    "narrow": PrefillTiles(rows=128, keys=64, warps=8, stages=5),
    "wide": PrefillTiles(rows=64, keys=32, warps=8, stages=3),
    "float32": PrefillTiles(rows=16, keys=16, warps=4, stages=3),
}
# These replace the tiles above on GPUs with more than 99 KiB of shared memory per block.
LARGE_PREFILL_TILES = PREFILL_TILES | {"wide": PrefillTiles(rows=64, keys=32, warps=8, stages=5)}


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    dtype: torch.dtype

    @property
    def kind(self) -> str:
        """Name the tiles to use. float32 has no tensor cores, so large tiles would only spill."""
        return "float32" if self.dtype == torch.float32 else "wide" if self.size > 128 else "narrow"

    def constants(self, window: int) -> dict[str, int]:
        block = max(next_power_of_2(self.size), _MIN_DOT)
        return {"HEAD_DIM": self.size, "BLOCK_D": block, "WINDOW": window}


class DecodeAttention:
    """Attends with one query per sequence, by Flash-Decoding: it splits the KV, and then merges.

    A step builds this once, and each layer calls it. The sequences have the step's first rows.
    """

    def __init__(self, heads: Heads, page_table: Tensor, seq_lens: Tensor, window: int) -> None:
        (batch, pages), group, tiles = (
            page_table.shape,
            heads.queries // heads.kv,
            DECODE_TILES[heads.kind],
        )
        programs = heads.kv * cdiv(group, _MIN_DOT)
        splits = max(tiles.programs // (batch * programs), _MIN_SPLITS)
        longest = min(pages * PAGE_SIZE, window or math.inf)
        self._splits = splits = min(splits, _MAX_SPLITS, math.ceil(longest / tiles.keys))
        lse = seq_lens.new_empty((batch, heads.queries, splits), dtype=torch.float32)
        self._tensors = page_table, seq_lens, lse.new_empty((*lse.shape, heads.size)), lse
        self._table_stride = page_table.stride(0)
        shared = heads.constants(window) | {"BLOCK_N": tiles.keys}
        self._attend = partial(
            _decode_kernel[splits, programs, batch], SCALE=_scale(heads.size), GROUP=group,
            KV_HEADS=heads.kv, PAGE_SIZE=PAGE_SIZE, BLOCK_M=_MIN_DOT, **shared,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        self._merge = partial(
            _merge_kernel[heads.queries, batch], BLOCK_S=_MAX_SPLITS, **shared, num_warps=4
        )

    def __call__(self, q: Tensor, cache: Tensor, out: Tensor) -> Tensor:
        """Each row of `q` begins with a token's query heads. `out` has only those heads."""
        _, seq_lens, outputs, lse = self._tensors
        self._attend(q, cache, *self._tensors, q.stride(0), self._table_stride)
        self._merge(outputs, lse, seq_lens, out, self._splits)
        return out


class PrefillAttention:
    """Attends with the last tokens of each sequence, whose keys and values are already cached.

    It is used as `DecodeAttention` is. Sequence b has the rows `starts[b]:starts[b + 1]`.
    """

    def __init__(
        self,
        heads: Heads,
        page_table: Tensor,
        seq_lens: Tensor,
        window: int,
        starts: Tensor,
        max_query_len: int,
        capability: tuple[int, int],
    ) -> None:
        table = LARGE_PREFILL_TILES if capability in _LARGE_SHARED_MEMORY else PREFILL_TILES
        group, tiles = heads.queries // heads.kv, table[heads.kind]
        self._tensors, self._table_stride = (page_table, seq_lens, starts), page_table.stride(0)
        self._attend = partial(
            _prefill_kernel[cdiv(max_query_len * group, tiles.rows), heads.kv, len(seq_lens)],
            SCALE=_scale(heads.size), GROUP=group, KV_HEADS=heads.kv, PAGE_SIZE=PAGE_SIZE,
            BLOCK_M=tiles.rows, BLOCK_N=tiles.keys, **heads.constants(window),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def __call__(self, q: Tensor, cache: Tensor, out: Tensor) -> Tensor:
        self._attend(q, cache, *self._tensors, out, q.stride(0), self._table_stride)
        return out


def _scale(head_dim: int) -> float:
    """Return the softmax scale in base 2, because the hardware's exponential is exp2."""
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def _attend(
    q, positions, keys_ptr, pages_ptr, start, end,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Attend causally to tokens [start, end). Return each row's output and its log2-sum-exp."""
    dims = tl.arange(0, BLOCK_D)
    # A row's window may exclude the first tiles, and then a maximum of -inf would give NaN.
    row_max = tl.full([BLOCK_M], -1e30 if WINDOW else float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first in range(start, end, BLOCK_N):
        tokens = first + tl.arange(0, BLOCK_N)
        pages = tl.load(pages_ptr + tokens // PAGE_SIZE, mask=tokens < end, other=0)
        slots = pages.to(tl.int64) * PAGE_SIZE + tokens % PAGE_SIZE
        k_ptrs = keys_ptr + slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims[None, :]
        # Mask the load itself: a NaN in an unused KV slot would survive a weight of zero.
        valid = (tokens < end)[:, None] & (dims < HEAD_DIM)[None, :]
        k = tl.load(k_ptrs, mask=valid, other=0.0)
        v = tl.load(k_ptrs + KV_HEADS * HEAD_DIM, mask=valid, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        # An infinite key can score -inf and look masked, so turn that score into NaN.
        scores += scores * 0.0
        scores = tl.where(tokens[None, :] <= positions[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(tokens[None, :] > positions[:, None] - WINDOW, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _visible_length(seq_len, WINDOW: tl.constexpr):
    """Return how many tokens a sequence's newest query sees."""
    if WINDOW:
        seq_len = tl.minimum(seq_len, WINDOW)
    return seq_len


@triton.jit
def _split_length(seq_len, splits, BLOCK_N: tl.constexpr):
    """Round up to whole tiles, which leaves a short context's last splits empty."""
    return tl.cdiv(seq_len, splits * BLOCK_N) * BLOCK_N


@kernel(do_not_specialize=["table_ptr", "seq_lens_ptr", "table_stride"])
def _decode_kernel(
    q_ptr, cache_ptr, table_ptr, seq_lens_ptr, partial_ptr, lse_ptr, q_stride, table_stride,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
):  # fmt: skip
    split, splits = tl.program_id(0), tl.num_programs(0)
    kv_head, head_tile = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    seq = tl.program_id(2).to(tl.int64)
    seq_len = tl.load(seq_lens_ptr + seq)
    visible = _visible_length(seq_len, WINDOW)
    split_length = _split_length(visible, splits, BLOCK_N)
    start = seq_len - visible + split * split_length
    if start >= seq_len:
        return
    end = tl.minimum(start + split_length, seq_len)

    group_heads = head_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    heads = kv_head * GROUP + group_heads
    dims = tl.arange(0, BLOCK_D)
    mask = (group_heads < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    q_ptrs = q_ptr + seq * q_stride + heads[:, None] * HEAD_DIM + dims[None, :]
    out, lse = _attend(
        tl.load(q_ptrs, mask=mask, other=0.0), tl.full([BLOCK_M], seq_len - 1, tl.int32),
        cache_ptr + kv_head * HEAD_DIM, table_ptr + seq * table_stride, start, end,
        SCALE, KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_M, BLOCK_N, BLOCK_D, 0,
    )  # fmt: skip
    rows = (seq * (KV_HEADS * GROUP) + heads) * splits + split
    tl.store(partial_ptr + rows[:, None] * HEAD_DIM + dims[None, :], out, mask=mask)
    tl.store(lse_ptr + rows, lse, mask=group_heads < GROUP)


@kernel(do_not_specialize=["seq_lens_ptr", "splits"])
def _merge_kernel(
    partial_ptr, lse_ptr, seq_lens_ptr, out_ptr, splits,
    HEAD_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
):  # fmt: skip
    seq = tl.program_id(1).to(tl.int64)
    row = seq * tl.num_programs(0) + tl.program_id(0)
    seq_len = _visible_length(tl.load(seq_lens_ptr + seq), WINDOW)
    written = tl.arange(0, BLOCK_S) * _split_length(seq_len, splits, BLOCK_N) < seq_len
    parts = row * splits + tl.arange(0, BLOCK_S)
    dims = tl.arange(0, BLOCK_D)

    lse = tl.load(lse_ptr + parts, mask=written, other=float("-inf"))
    partial = tl.load(
        partial_ptr + parts[:, None] * HEAD_DIM + dims[None, :],
        mask=written[:, None] & (dims < HEAD_DIM)[None, :],
        other=0.0,
    )
    weights = tl.exp2(lse - tl.max(lse, 0))
    out = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + row * HEAD_DIM + dims, out, mask=dims < HEAD_DIM)


@kernel(do_not_specialize=["table_ptr", "seq_lens_ptr", "starts_ptr", "table_stride"])
def _prefill_kernel(
    q_ptr, cache_ptr, table_ptr, seq_lens_ptr, starts_ptr, out_ptr, q_stride, table_stride,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
):  # fmt: skip
    # The last tiles see the most keys, so they go first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M
    kv_head = tl.program_id(1)
    seq = tl.program_id(2).to(tl.int64)
    query_start = tl.load(starts_ptr + seq)
    query_len = tl.load(starts_ptr + seq + 1) - query_start
    if first_row >= query_len * GROUP:
        return
    seq_len = tl.load(seq_lens_ptr + seq)
    prefix_len, first_query = seq_len - query_len, first_row // GROUP
    start = 0
    if WINDOW:
        start = tl.maximum(prefix_len + first_query + 1 - WINDOW, 0)
    end = tl.minimum(prefix_len + tl.cdiv(first_row + BLOCK_M, GROUP), seq_len)

    # Move the pointers to the tile's first token, so that the offsets within it fit in 32 bits.
    # With 64-bit offsets, the kernel spills registers on sm_80 and sm_89.
    first_token = (query_start + first_query).to(tl.int64)
    out_stride = KV_HEADS * GROUP * HEAD_DIM
    q_ptr += first_token * q_stride
    out_ptr += first_token * out_stride

    rows = first_row + tl.arange(0, BLOCK_M)
    queries = rows // GROUP
    tokens = (queries - first_query)[:, None]
    dims = tl.arange(0, BLOCK_D)
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD_DIM + dims[None, :]
    mask = (queries < query_len)[:, None] & (dims < HEAD_DIM)[None, :]
    q = tl.load(q_ptr + (tokens * q_stride + columns), mask=mask, other=0.0)
    out, _ = _attend(
        q, prefix_len + queries,
        cache_ptr + kv_head * HEAD_DIM, table_ptr + seq * table_stride, start, end,
        SCALE, KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_M, BLOCK_N, BLOCK_D, WINDOW,
    )  # fmt: skip
    tl.store(out_ptr + (tokens * out_stride + columns), out, mask=mask)

"""What adapters change in the embedding and the head. `TritonLora` calls these.

Each kernel runs after the base model's operation, and rewrites the rows that have an adapter.
"""

import triton
import triton.language as tl
from torch import Tensor

from server.core.kernels import LoraWeights, SavedMatrices
from server.platforms.cuda.kernels import cdiv
from server.platforms.cuda.launch import kernel

_RANKS, _COLUMNS = 16, 256  # the embedding's tile
_ROWS, _OUTPUTS, _DEPTH_BYTES = 32, 64, 128  # the head's tile
_STEP_ARGUMENTS = ["adapters_ptr", "ids_ptr", "vocab_start", "vocab_size"]


def add_embedding(
    slots: Tensor, input_ids: Tensor, y: Tensor, weights: LoraWeights[Tensor], vocab_start: int
) -> None:
    (tokens, width), (_, _, max_rank, vocab_size) = y.shape, weights.a.shape
    _add_embedding_kernel[tokens, cdiv(width, _COLUMNS)](
        weights.a, weights.b, weights.ranks, y, slots, input_ids, vocab_start, vocab_size, width,
        weights.ranks.shape[1], MAX_RANK=max_rank, BLOCK_R=_RANKS, BLOCK_N=_COLUMNS, num_warps=4,
    )  # fmt: skip


def replace_embedding(
    slots: Tensor, input_ids: Tensor, y: Tensor, saved: SavedMatrices[Tensor], vocab_start: int
) -> None:
    _, vocab_size, width = saved.matrices.shape
    _replace_embedding_kernel[len(y), cdiv(width, _COLUMNS)](
        *saved, y, slots, input_ids, vocab_start, vocab_size, width, BLOCK_N=_COLUMNS, num_warps=1
    )


def replace_logits(slots: Tensor, x: Tensor, y: Tensor, saved: SavedMatrices[Tensor]) -> None:
    num_adapters, height, width = saved.matrices.shape
    _replace_logits_kernel[cdiv(len(x), _ROWS), cdiv(height, _OUTPUTS), num_adapters](
        x.contiguous(), *saved, y, slots, len(x), height, width, y.stride(0), BLOCK_M=_ROWS,
        BLOCK_N=_OUTPUTS, BLOCK_K=_DEPTH_BYTES // x.itemsize, num_warps=4, num_stages=4,
    )  # fmt: skip


@triton.jit
def _adapted_token(adapters_ptr, ids_ptr, row, vocab_start, vocab_size):
    """Return a row's adapter from 0, its token on this rank, and whether it has both."""
    adapter = tl.load(adapters_ptr + row).to(tl.int64) - 1
    token = tl.load(ids_ptr + row) - vocab_start
    return adapter, token, (adapter >= 0) & (token >= 0) & (token < vocab_size)


@kernel(do_not_specialize=[*_STEP_ARGUMENTS, "ranks_ptr", "ranks_width"])
def _add_embedding_kernel(
    a_ptr, b_ptr, ranks_ptr, y_ptr, adapters_ptr, ids_ptr, vocab_start, vocab_size, width,
    ranks_width, MAX_RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    adapter, token, is_adapted = _adapted_token(adapters_ptr, ids_ptr, row, vocab_start, vocab_size)
    rank = tl.load(ranks_ptr + adapter * ranks_width, mask=is_adapted, other=0)
    if rank == 0:
        return
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    y_ptrs, in_y = y_ptr + row * width + columns, columns < width
    acc = tl.load(y_ptrs, mask=in_y, other=0.0).to(tl.float32)
    for first in range(0, MAX_RANK, BLOCK_R):
        ranks = (first + tl.arange(0, BLOCK_R))[:, None]
        rows = adapter * MAX_RANK + ranks
        a = tl.load(a_ptr + rows * vocab_size + token, mask=ranks < rank, other=0.0)
        b_ptrs = b_ptr + rows * width + columns[None, :]
        b = tl.load(b_ptrs, mask=(ranks < rank) & in_y[None, :], other=0.0)
        acc += tl.sum(a.to(tl.float32) * b.to(tl.float32), 0)
    tl.store(y_ptrs, acc, mask=in_y)


@kernel(do_not_specialize=[*_STEP_ARGUMENTS, "present_ptr"])
def _replace_embedding_kernel(
    matrices_ptr, present_ptr, y_ptr, adapters_ptr, ids_ptr, vocab_start, vocab_size, width,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    adapter, token, is_adapted = _adapted_token(adapters_ptr, ids_ptr, row, vocab_start, vocab_size)
    if tl.load(present_ptr + adapter, mask=is_adapted, other=0) == 0:
        return
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = (adapter * vocab_size + token) * width
    values = tl.load(matrices_ptr + start + columns, mask=columns < width)
    tl.store(y_ptr + row * width + columns, values, mask=columns < width)


@kernel(do_not_specialize=["present_ptr", "adapters_ptr", "tokens"])
def _replace_logits_kernel(
    x_ptr, matrices_ptr, present_ptr, y_ptr, adapters_ptr, tokens, height, width, y_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    adapter = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_active = tl.load(adapters_ptr + rows, mask=rows < tokens, other=0) == adapter + 1
    if tl.max(is_active.to(tl.int32), 0) * tl.load(present_ptr + adapter) == 0:
        return
    outputs, inner = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + rows[:, None] * width
    w_ptrs = matrices_ptr + (adapter * height + tl.minimum(outputs, height - 1))[:, None] * width
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, width, BLOCK_K):
        k = (first + inner)[None, :]
        x = tl.load(x_ptrs + k, mask=is_active[:, None] & (k < width), other=0.0)
        w = tl.load(w_ptrs + k, mask=k < width, other=0.0)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    y_ptrs = y_ptr + rows[:, None] * y_stride + outputs[None, :]
    tl.store(y_ptrs, acc, mask=is_active[:, None] & (outputs < height)[None, :])

"""Kernels for 4-bit and 8-bit weights in their files' layouts. `cuda/packed.py` launches them.

Sizes are runtime arguments, so that a model's matrices share their variants. The dense kernels take
up to three matrices, such as q, k and v, which differ only in height, and number their tiles of
outputs consecutively. A matrix of height 0 fills an unused place.
"""

import triton
import triton.language as tl

from server.platforms.cuda.kernels.experts import expert_rows
from server.platforms.cuda.kernels.unpack import dequantize_tile, multiply
from server.platforms.cuda.launch import kernel

_SIZES = ["groups", "group_size", "group_shift", "skip", "block_height"]


@kernel(do_not_specialize=["tokens", "split_tiles", *_SIZES])
def packed_matmul_kernel(
    x_ptr, out_ptr, partial_ptr, tokens, out_width, split_tiles,
    values_0, scales_0, zeros_0, indices_0, global_0, height_0,
    values_1, scales_1, zeros_1, indices_1, global_1, height_1,
    values_2, scales_2, zeros_2, indices_2, global_2, height_2,
    width, groups, group_size, group_shift, skip, block_height,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, REGULAR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply on a grid of (output tiles, row tiles, splits of the inputs).

    With several splits, each writes its share to `partial` instead of `out`.
    """
    part, first_n, first_column = _locate(tl.program_id(0), height_0, height_1, BLOCK_N)
    height, split = _select(part, height_0, height_1, height_2), tl.program_id(2)
    rows = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    start = split * split_tiles * BLOCK_K
    acc = multiply(
        x_ptr + rows * width, rows < tokens,
        _select(part, values_0, values_1, values_2), _select(part, scales_0, scales_1, scales_2),
        _select(part, zeros_0, zeros_1, zeros_2), _select(part, indices_0, indices_1, indices_2),
        (height, width, groups, group_size, group_shift, skip, block_height),
        first_n, start, tl.minimum(start + split_tiles * BLOCK_K, width),
        LAYOUT, ZERO_BIAS, REGULAR, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    if global_0 is not None:
        acc *= tl.load(_select(part, global_0, global_1, global_2))
    columns = tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < tokens)[:, None] & (first_n + columns < height)
    if tl.num_programs(2) == 1:
        tl.store(out_ptr + rows[:, None] * out_width + first_column + columns, acc, mask=mask)
    else:
        offsets = (split * tokens + rows[:, None]) * (height_0 + height_1 + height_2)
        tl.store(partial_ptr + offsets + first_column + columns, acc, mask=mask)


@kernel(do_not_specialize=["splits"])
def sum_splits_kernel(
    partial_ptr, out_ptr, splits, height, out_width, BLOCK_S: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Add up `partial`, which is [splits, tokens, height], in a fixed order."""
    token, split = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_S)[:, None]
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = (split * tl.num_programs(1) + token) * height + columns[None, :]
    mask = (split < splits) & (columns < height)[None, :]
    total = tl.sum(tl.load(partial_ptr + offsets, mask=mask, other=0.0), 0)
    tl.store(out_ptr + token * out_width + columns, total, mask=columns < height)


@kernel(do_not_specialize=["first_tile", *_SIZES])
def dequantize_kernel(
    out_ptr, first_tile, out_height,
    values_0, scales_0, zeros_0, indices_0, global_0, height_0,
    values_1, scales_1, zeros_1, indices_1, global_1, height_1,
    values_2, scales_2, zeros_2, indices_2, global_2, height_2,
    width, groups, group_size, group_shift, skip, block_height,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, REGULAR: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Write `out_height` outputs from `first_tile` on. `out` is input-major if the layout is."""
    _, _, origin = _locate(first_tile, height_0, height_1, BLOCK_N)
    tile, first = first_tile + tl.program_id(0), tl.program_id(1) * BLOCK_K
    part, first_n, first_column = _locate(tile, height_0, height_1, BLOCK_N)
    height = _select(part, height_0, height_1, height_2)
    weights = dequantize_tile(
        _select(part, values_0, values_1, values_2), _select(part, scales_0, scales_1, scales_2),
        _select(part, zeros_0, zeros_1, zeros_2), _select(part, indices_0, indices_1, indices_2),
        (height, width, groups, group_size, group_shift, skip, block_height), first_n, first,
        LAYOUT, ZERO_BIAS, REGULAR, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    if global_0 is not None:
        weights *= tl.load(_select(part, global_0, global_1, global_2))
    k, n = (first + tl.arange(0, BLOCK_K))[:, None], tl.arange(0, BLOCK_N)[None, :]
    column = first_column - origin + n
    offsets = k * out_height + column if LAYOUT == "awq" or LAYOUT == "gptq" else column * width + k
    tl.store(out_ptr + offsets, weights, mask=(k < width) & (first_n + n < height))


@kernel(do_not_specialize=["tokens", "choices_per_row", *_SIZES])
def packed_experts_kernel(
    x_ptr, out_ptr, table_ptr, tokens, choices_per_row,
    values_ptr, scales_ptr, zeros_ptr, indices_ptr, global_ptr, height,
    width, groups, group_size, group_shift, skip, block_height,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, REGULAR: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply on a grid of (output tiles, matrices of an expert, row tiles)."""
    part, parts, first_n = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * BLOCK_N
    expert, choices, has_row = expert_rows(
        table_ptr, tl.program_id(2), tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return
    matrix = expert * parts + part
    values_ptr += matrix * height * width // _values_per_element(LAYOUT)
    scales_ptr += matrix * tl.cdiv(height, block_height) * groups
    acc = multiply(
        x_ptr + (choices // choices_per_row).to(tl.int64) * width, has_row, values_ptr, scales_ptr,
        None if zeros_ptr is None else zeros_ptr + matrix * (height // 8) * groups,
        None if indices_ptr is None else indices_ptr + matrix * width,
        (height, width, groups, group_size, group_shift, skip, block_height), first_n, 0, width,
        LAYOUT, ZERO_BIAS, REGULAR, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    if global_ptr is not None:
        acc *= tl.load(global_ptr + matrix)
    columns = (first_n + tl.arange(0, BLOCK_N))[None, :]
    out_ptrs = out_ptr + (choices.to(tl.int64)[:, None] * parts + part) * height + columns
    tl.store(out_ptrs, acc, mask=has_row[:, None] & (columns < height))


@triton.constexpr_function
def _values_per_element(layout):
    return {"fp8": 1, "int8": 1, "nvfp4": 2}.get(layout, 8)


@triton.jit
def _locate(tile, height_0, height_1, BLOCK_N: tl.constexpr):
    """Return a tile's matrix, and its first output within that matrix and among all three."""
    second = tl.cdiv(height_0, BLOCK_N)
    third = second + tl.cdiv(height_1, BLOCK_N)
    part = (tile >= second).to(tl.int32) + (tile >= third).to(tl.int32)
    first_n = (tile - _select(part, 0, second, third)) * BLOCK_N
    return part, first_n, _select(part, 0, height_0, height_0 + height_1) + first_n


@triton.jit  # noqa: RET503 (Triton cannot compile `return None`)
def _select(part, first, second, third):
    if first is not None:
        return tl.where(part == 0, first, tl.where(part == 1, second, third))

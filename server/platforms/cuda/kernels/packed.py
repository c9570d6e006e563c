"""Matmuls by 4-bit and FP8 weights in their files' layouts, dequantized one tile at a time.

`server/layers/quantization/packed.py` describes the layouts. Sizes are runtime arguments, so that a
model's matrices share their compiled kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.layers.quantization.packed import INPUT_MAJOR, PackedMatrix
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.kernels.experts import expert_tile
from server.platforms.cuda.launch import kernel

_FEW_ROWS = 16


def packed_matmul(x: Tensor, matrix: PackedMatrix[Tensor], out: Tensor) -> None:
    """Write x Wᵀ to `out`, which may be a column slice of a wider tensor."""
    rows = _FEW_ROWS if len(x) <= _FEW_ROWS or x.dtype == torch.float32 else 64
    _launch(x, matrix, out, cdiv(len(x), rows), rows, len(x))


def packed_expert_matmul(
    x: Tensor, members: Tensor, sizes: Tensor, choices: int, stack: PackedMatrix[Tensor], parts: int
) -> Tensor:
    """Run a `GroupedMatmul`. `stack` holds `parts` matrices for each expert in turn."""
    (count, tokens), out = members.shape, x.new_empty((choices, parts * stack.packing.height))
    rows = _FEW_ROWS if tokens <= _FEW_ROWS or x.dtype == torch.float32 else 64
    tiles = min(choices, choices // rows + count)  # each expert's last tile may be partial
    _launch(x, stack, out, tiles, rows, tokens, members, sizes, parts)
    return out


def _launch(
    x: Tensor,
    matrix: PackedMatrix[Tensor],
    out: Tensor,
    tiles: int,
    rows: int,
    tokens: int,
    members: Tensor | None = None,
    sizes: Tensor | None = None,
    parts: int = 1,
) -> None:
    packing, values, scales, zeros, indices = matrix
    experts = 1 if members is None else len(members)
    layout, group_size, skip = packing.layout, packing.group_size, packing.skip
    groups = len(scales) // (experts * parts) if layout in INPUT_MAJOR else scales.shape[1]
    # With few rows, narrow tiles give enough programs to fill the GPU.
    side, depth = 32 if rows == _FEW_ROWS else 64, 64 if group_size % 64 == 0 else 32
    is_uniform = indices is None and (groups == 1 or group_size % depth == skip % depth == 0)
    _packed_matmul_kernel[tiles * cdiv(packing.height, side), parts](
        x.contiguous(), values.view(torch.uint8) if layout == "fp8" else values, scales, zeros,
        indices, members, sizes, out, tokens, out.stride(0), packing.height, packing.width, groups,
        group_size, skip, packing.block_height, LAYOUT=layout,
        ZERO_BIAS=packing.zero_bias, UNIFORM=is_uniform, EXPERTS=experts, PARTS=parts,
        PER_ROW=len(out) // len(x), BLOCK_E=next_power_of_2(experts), BLOCK_M=rows,
        BLOCK_N=side, BLOCK_K=depth, num_warps=4, num_stages=3,
    )  # fmt: skip


@kernel(do_not_specialize=["tokens", "groups", "group_size", "skip", "block_height"])
def _packed_matmul_kernel(
    x_ptr, values_ptr, scales_ptr, zeros_ptr, indices_ptr, members_ptr, sizes_ptr, out_ptr,
    tokens, out_width, height, width, groups, group_size, skip, block_height,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, UNIFORM: tl.constexpr, EXPERTS: tl.constexpr,
    PARTS: tl.constexpr, PER_ROW: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_n, part = tl.cdiv(height, BLOCK_N), tl.program_id(1)
    tile, first_n = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n * BLOCK_N
    if members_ptr is None:
        matrix, rows = 0, (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        has_row = rows < tokens
    else:
        expert, member = expert_tile(sizes_ptr, tile, EXPERTS, BLOCK_E, BLOCK_M)
        if expert >= EXPERTS:
            return
        has_row, matrix = member < tl.load(sizes_ptr + expert), expert * PARTS + part
        rows = tl.load(members_ptr + expert * tokens + member, mask=has_row, other=0).to(tl.int64)
    values_ptr += matrix * height * width // (1 if LAYOUT == "fp8" else 8)
    scales_ptr += matrix * tl.cdiv(height, block_height) * groups
    outputs = first_n + tl.arange(0, BLOCK_N)
    n = tl.minimum(outputs, height - 1)[None, :]

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, width, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        k = tl.minimum(inputs, width - 1)[:, None]
        if UNIFORM:
            group = (first + skip) // group_size
        elif indices_ptr is None:
            group = (k + skip) // group_size
        else:  # the indices may not be loaded yet, so clamp them
            group = tl.minimum(tl.maximum(tl.load(indices_ptr + matrix * width + k), 0), groups - 1)
        w = _load_values(values_ptr, first, first_n, height, width, LAYOUT, BLOCK_K, BLOCK_N)
        if zeros_ptr is not None:
            zeros = zeros_ptr + matrix * (height // 8) * groups
            w -= (_load_zeros(zeros, group, n, height, groups, LAYOUT) + ZERO_BIAS) & 15
        elif LAYOUT != "fp8":
            w -= 8
        if LAYOUT == "awq" or LAYOUT == "gptq":
            scale = tl.load(scales_ptr + group * height + n)
        else:
            scale = tl.load(scales_ptr + n // block_height * groups + group)
        x_ptrs = x_ptr + (rows // PER_ROW)[:, None] * width + inputs[None, :]
        x = tl.load(x_ptrs, mask=has_row[:, None] & (inputs < width)[None, :], other=0.0)
        weights = (w.to(tl.float32) * scale.to(tl.float32)).to(x.dtype)
        acc = tl.dot(x, weights, acc, input_precision="ieee")
    out_ptrs = out_ptr + rows[:, None] * out_width + part * height + outputs[None, :]
    tl.store(out_ptrs, acc, mask=has_row[:, None] & (outputs < height)[None, :])


@triton.jit
def _load_values(
    ptr, first, first_n, height, width,
    LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Load a tile of [inputs, outputs] from (`first`, `first_n`). Each word is loaded once."""
    k, n = (first + tl.arange(0, BLOCK_K))[:, None], (first_n + tl.arange(0, BLOCK_N))[None, :]
    if LAYOUT == "fp8":
        bits = tl.load(ptr + n * width + k, mask=(k < width) & (n < height), other=0).to(tl.int32)
        # Ampere cannot cast from FP8, so go through float16, whose exponent bias is 8 larger.
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        values = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    elif LAYOUT == "awq":
        word = (first_n // 8 + tl.arange(0, BLOCK_N // 8))[None, :]
        words = tl.load(
            ptr + k * (height // 8) + word, mask=(k < width) & (word < height // 8), other=0
        )
        shifts = 4 * _awq_nibble(tl.arange(0, 8))
        values = tl.reshape(words[:, :, None] >> shifts[None, None, :], [BLOCK_K, BLOCK_N]) & 15
    else:
        word = (first // 8 + tl.arange(0, BLOCK_K // 8))[:, None]
        offsets = word * height + n if LAYOUT == "gptq" else n * (width // 8) + word
        words = tl.load(ptr + offsets, mask=(word < width // 8) & (n < height), other=0)
        shifts = 4 * tl.arange(0, 8)
        values = tl.reshape(words[:, None, :] >> shifts[None, :, None], [BLOCK_K, BLOCK_N]) & 15
    return values


@triton.jit
def _load_zeros(ptr, group, n, height, groups, LAYOUT: tl.constexpr):
    """Load the zero points, each shifted into the low four bits."""
    word = n // 8 * groups + group if LAYOUT == "w4a16" else group * (height // 8) + n // 8
    return tl.load(ptr + word) >> 4 * (_awq_nibble(n % 8) if LAYOUT == "awq" else n % 8)


@triton.jit
def _awq_nibble(output):
    return output // 2 + output % 2 * 4

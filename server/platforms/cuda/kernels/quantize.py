"""Dynamic quantization of activations to FP8, in one kernel."""

import torch
import triton.language as tl
from torch import Tensor

from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.launch import kernel

_TILE = 2048


def quantize_fp8(x: Tensor, groups: int, rows: int) -> tuple[Tensor, Tensor]:
    """Quantize x with one scale for each of `groups` equal parts of a row, and pad it to `rows`.

    The scales are float32 [rows, groups], column-major. A part that is not finite gets a NaN scale.
    """
    size = x.shape[1] // groups
    out = x.new_empty((rows, x.shape[1]), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((groups, rows), dtype=torch.float32)
    # Per-row scaling always uses the full tile, so that all widths share one variant.
    block = _TILE if groups == 1 else min(next_power_of_2(size), _TILE)
    _quantize_kernel[(cdiv(rows * groups, _TILE // block),)](
        x.contiguous(), out, scales, size, groups, len(x), rows,
        BLOCK_G=_TILE // block, BLOCK=block, num_warps=8,
    )  # fmt: skip
    return out, scales.t()


@kernel(do_not_specialize=["groups", "used_rows", "rows"])
def _quantize_kernel(
    x_ptr, out_ptr, scales_ptr, size, groups, used_rows, rows,
    BLOCK_G: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    parts = tl.program_id(0) * BLOCK_G + tl.arange(0, BLOCK_G)
    row = parts // groups
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = parts[:, None].to(tl.int64) * size + columns
    is_used, is_stored = (row < used_rows)[:, None], (row < rows)[:, None]

    max_abs = tl.zeros([BLOCK_G, BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        x = tl.load(x_ptr + offsets + first, mask=is_used & (first + columns < size), other=0.0)
        max_abs = tl.maximum(max_abs, tl.abs(x.to(tl.float32)), propagate_nan=tl.PropagateNan.ALL)
    # `tl.max` ignores NaN, so the sum restores it.
    scale = tl.maximum(tl.max(max_abs, 1), 1e-12) / 448.0 + tl.sum(max_abs * 0.0, 1)
    tl.store(scales_ptr + parts % groups * rows + row, scale, mask=row < rows)

    for first in range(0, size, BLOCK):
        inside = first + columns < size
        x = tl.load(x_ptr + offsets + first, mask=is_used & inside, other=0.0).to(tl.float32)
        tl.store(out_ptr + offsets + first, x / scale[:, None], mask=is_stored & inside)

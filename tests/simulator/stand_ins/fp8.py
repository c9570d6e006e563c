import torch

from server.platforms.cuda.fp8 import quantize_in_torch
from tests.simulator.stand_ins import stands_in


@stands_in("out_ptr", "scales_ptr")
def _quantize_kernel(a):
    values, scales = quantize_in_torch(a.x_ptr, a.groups, a.rows)
    a.out_ptr.copy_(values)
    a.scales_ptr.copy_(scales.t())


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None):
    """Multiply, with the checks that torch makes on a GPU for row and block scales."""
    (m, k), n = a.shape, b.shape[1]
    by_row = (scale_a.shape, scale_b.shape) == ((m, 1), (1, n))
    by_block = (scale_a.shape, scale_b.shape) == ((m, k // 128), (k // 128, n // 128))
    rules = {
        "FP8 values and float32 scales": (a.dtype, b.dtype, scale_a.dtype, scale_b.dtype)
        == (torch.float8_e4m3fn,) * 2 + (torch.float32,) * 2,
        "a row-major and b column-major": a.is_contiguous() and b.t().is_contiguous(),
        "sizes that 16 divides": k % 16 == n % 16 == 0,
        "scales by row, or by block with the outer dimension fastest": (
            (by_row and scale_a.is_contiguous() and scale_b.is_contiguous())
            or (by_block and scale_a.stride() == (1, m) and scale_b.t().is_contiguous())
        ),
        "blocks four at a time": by_row or m % 4 == k % 512 == 0,
    }
    for rule, is_kept in rules.items():
        if not is_kept:
            raise RuntimeError(f"_scaled_mm needs {rule}")

    def widen(x, scale):
        for dim in (0, 1):
            scale = scale.repeat_interleave(x.shape[dim] // scale.shape[dim], dim)
        return x.float() * scale

    return (widen(a, scale_a) @ widen(b, scale_b)).to(out_dtype)

import math

import pytest
import torch

from server.platforms.cuda.fp8 import quantize_in_torch
from server.platforms.cuda.kernels.quantize import quantize_fp8


@pytest.fixture(autouse=True)
def needs_fp8(target):
    if target.capability < (8, 9):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(("width", "groups"), [(48, 1), (2064, 1), (512, 4), (1536, 12)])
def test_values_and_scales_are_torchs(target, width, groups):
    x = target.randn(5, width)
    x[1] *= 1000
    x[2] = 0
    values, scales = target.run(quantize_fp8, x, groups, 8)
    expected, expected_scales = quantize_in_torch(x, groups, 8)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    assert scales.t().is_contiguous() and values.dtype == expected.dtype
    values, expected = values.float(), expected.float()
    torch.testing.assert_close(values, expected, rtol=1 / 8, atol=2**-6)  # a step of FP8
    assert (values != expected).float().mean() < 0.01  # ties


def test_a_non_finite_input_reaches_its_own_scale_and_no_other(target):
    x = target.randn(4, 256)
    x[:3, 5] = torch.tensor([math.nan, math.inf, -math.inf])
    _, scales = target.run(quantize_fp8, x, 2, 4)
    assert scales.isfinite().tolist() == [[False, True]] * 3 + [[True, True]]

import math

import pytest
import torch

from server.platforms.cuda.fp8 import Fp8Kernels, quantize_in_torch
from server.platforms.cuda.kernels.quantize import quantize_fp8
from server.platforms.cuda.packed import TritonPackedKernels
from tests.support.cuda_targets import NEEDS_GPU


@pytest.fixture
def needs_fp8(target):
    if target.capability < (8, 9):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(("width", "groups"), [(48, 1), (2064, 1), (512, 4), (1536, 12)])
@pytest.mark.usefixtures("needs_fp8")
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


@pytest.mark.usefixtures("needs_fp8")
def test_a_non_finite_input_reaches_its_own_scale_and_no_other(target):
    x = target.randn(4, 256)
    x[:3, 5] = torch.tensor([math.nan, math.inf, -math.inf])
    _, scales = target.run(quantize_fp8, x, 2, 4)
    assert scales.isfinite().tolist() == [[False, True]] * 3 + [[True, True]]


@pytest.mark.parametrize(
    "block", [pytest.param(block, marks=NEEDS_GPU) for block in [(1, 12288), (128, 128)]]
)
def test_cublas_reads_the_scales_as_we_lay_them_out(block):
    capability, (height, width) = torch.cuda.get_device_capability(), (1024, 12288)
    kernels = Fp8Kernels(capability, TritonPackedKernels(capability), quantize_fp8)
    values = torch.randn(height, width, device="cuda").to(torch.float8_e4m3fn)
    if not kernels.can_multiply("row" if block[0] == 1 else "block", values):
        pytest.skip("cuBLAS does not take these scales here")
    scales = torch.rand(height // block[0], width // block[1], device="cuda") + 0.1
    weight = values.float() * torch.kron(scales, scales.new_ones(block))
    for tokens in (3, 17, 127, 512):
        x = torch.randn(tokens, width, device="cuda") * (1 + weight[0].abs())
        expected, y = x @ weight.t(), kernels.scaled_matmul(x.bfloat16(), values.t(), scales.t())
        assert y is not None and (y - expected).norm() < 0.05 * expected.norm()

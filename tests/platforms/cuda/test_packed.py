import math

import pytest
import torch

from server.core.config import ExpertsConfig
from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedMatrix
from server.platforms.cuda import packed
from server.platforms.cuda.packed import TritonPackedKernels
from tests.support.experts import mixture
from tests.support.packed import KINDS, random_matrix, random_stack

AMPERE = (8, 0)  # any GPU can run its way of reading FP8
REGULAR = ["awq-128", "gptq-128", "w4a16", "fp8-blocks", "int8-by-row", "nvfp4"]


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


@pytest.fixture
def place(target):
    torch.manual_seed(0)
    return lambda tensor: tensor.to(target.device)


@pytest.fixture
def in_16_bits(target):
    if target.dtype == torch.float32:
        pytest.skip("float32 takes the path that the tests of odd sizes cover")


def multiply(capability, x, parts, bias=None):
    return TritonPackedKernels(capability).weight(parts).matmul(x, bias)


def multiply_in_little_scratch(*args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "SCRATCH_BYTES", 2 * 128 * 128 * 2)
        return multiply(*args)


def through_experts(capability, x, logits, config, gate_up, down):
    return TritonPackedKernels(capability).experts(config, gate_up, down)(x, logits, None)


def assert_multiplies(target, place, kind, tokens, heights, width, function=multiply):
    parts, weights = zip(*(random_matrix(kind, h, width, place) for h in heights), strict=True)
    x, bias = target.randn(tokens, width), target.randn(sum(heights))
    expected = x.cpu().double() @ torch.cat(weights).t() + bias.cpu()
    target.assert_close(target.run(function, target.capability, x, parts, bias), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_matmul_of_odd_sizes(target, place, kind):
    assert_multiplies(target, place, kind, 3, (40, 8), 136)


@pytest.mark.parametrize("kind", [*REGULAR, *exhaustive(*sorted(set(KINDS) - set(REGULAR)))])
@pytest.mark.usefixtures("in_16_bits")
def test_fused_matrices_of_regular_sizes(target, place, kind):
    assert_multiplies(target, place, kind, 3, (32, 64, 32), 128)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", REGULAR)
@pytest.mark.parametrize("tokens", [16, 50, 130])
@pytest.mark.usefixtures("in_16_bits")
def test_several_tiles_in_each_of_several_splits(target, place, kind, tokens):
    assert_multiplies(target, place, kind, tokens, (160, 32), 19 * 128)


@pytest.mark.usefixtures("in_16_bits")
def test_more_matrices_than_one_launch_takes(target, place):
    assert_multiplies(target, place, "w4a16", 2, (32,) * 4, 128)


def test_only_matrices_of_one_format_share_a_launch():
    def launches(*kinds):
        parts = [random_matrix(kind, 64, 256)[0] for kind in kinds]
        return len(TritonPackedKernels(AMPERE).weight(parts).launches)

    assert launches("awq", "awq", "awq") == 1
    assert launches("awq", "awq-128") == launches("fp8-by-row", "fp8-blocks") == 2


@pytest.mark.parametrize(
    "kind",
    ["awq-128", "gptq-act-order", "nvfp4", *exhaustive("w4a16", "fp8-blocks", "int8-by-row")],
)
def test_many_tokens_dequantize_a_few_outputs_at_a_time(target, place, kind):
    assert_multiplies(target, place, kind, 257, (160, 32, 64), 128, multiply_in_little_scratch)


@pytest.mark.parametrize("tokens", [70, *exhaustive(300)])
@pytest.mark.usefixtures("in_16_bits")
def test_a_slice_that_begins_inside_a_group(target, place, tokens):
    (_, values, scales, zeros, *_), weight = random_matrix("awq-128", 32, 256, place)
    part = PackedMatrix(Packing("awq", 32, 160, 1, 128, skip=96), values[96:], scales, zeros)
    x = target.randn(tokens, 160)
    y = target.run(multiply, target.capability, x, [part])
    target.assert_close(y, x.cpu().double() @ weight[:, 96:].t())


@pytest.mark.parametrize("kind", ["fp8-blocks", "nvfp4"])  # NVFP4's scales are FP8.
def test_ampere_reads_fp8_in_several_tiles(target, place, kind):
    part, weight = random_matrix(kind, 32, 256, place)
    x = target.randn(2, 256)
    target.assert_close(target.run(multiply, AMPERE, x, [part]), x.cpu().double() @ weight.t())


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("tokens", [1, *exhaustive(257)])
def test_every_fp8_value_is_read_exactly(target, place, is_native, tokens):
    values = torch.zeros(256, 32, dtype=torch.uint8)
    values[range(256), torch.arange(256) % 31] = torch.arange(256, dtype=torch.uint8)
    values, ramp = values.view(torch.float8_e4m3fn), 2.0 ** (torch.arange(32) % 5)
    part = PackedMatrix(Packing("fp8", 256, 32, 256, 32), place(values), place(torch.ones(1, 1)))
    x = place(ramp.to(target.dtype).expand(tokens, 32))
    y = target.run(multiply, target.capability if is_native else AMPERE, x, [part])
    expected = (values.float() @ ramp).to(target.dtype)
    torch.testing.assert_close(y[-1].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("in_16_bits")
def test_a_scale_that_is_nan_reaches_only_its_output(target, place):
    part, _ = random_matrix("awq-128", 32, 256, place)
    part.scales[1, 13] = math.nan
    y = target.run(multiply, target.capability, target.randn(1, 256), [part])
    assert y[0].isnan().nonzero().tolist() == [[13]]


def test_indices_that_are_out_of_range_read_only_the_groups(target, place):
    part, _ = random_matrix("gptq-act-order", 16, 64, place)
    part.indices[:4] = torch.tensor([-1, 4, 2**31 - 1, -(2**31)])
    assert target.run(multiply, target.capability, target.randn(2, 64), [part]).abs().max() < 10


@pytest.mark.parametrize(
    "kind",
    ["awq", "gptq-act-order", *exhaustive("w4a16-zeros", "int8-by-row"), "fp8-blocks", "nvfp4"],
)
@pytest.mark.parametrize("sizes", [(2, 32), *exhaustive((2, 40), (260, 32))], ids=str)
def test_experts(target, place, kind, sizes):
    tokens, width = sizes
    config = ExpertsConfig(count=3, top_k=2, width=width, normalizes=True)
    (gate_up, first), (down, second) = (
        random_stack(kind, *shape, place) for shape in [(6, width, 64), (3, 64, width)]
    )
    x, logits = target.randn(tokens, 64), target.randn(tokens, 3)
    expected = mixture(x, logits, None, first.view(3, -1, 64), second, 2, True)
    y = target.run(through_experts, target.capability, x, logits, config, gate_up, down)
    target.assert_close(y, expected)

import pytest
import torch

from server.core.config import ExpertsConfig
from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedMatrix
from server.platforms.cuda.packed import TritonPackedKernels
from tests.support.experts import mixture
from tests.support.packed import KINDS, random_matrix, random_stack


@pytest.fixture
def place(target):
    torch.manual_seed(0)
    return lambda tensor: tensor.to(target.device)


def multiply(x, parts, bias):
    return TritonPackedKernels().weight(parts).matmul(x, bias)


def through_experts(x, logits, config, gate_up, down):
    return TritonPackedKernels().experts(config, gate_up, down)(x, logits, None)


@pytest.mark.parametrize("kind", KINDS)
def test_matmul_of_odd_sizes(target, place, kind):
    parts, weights = zip(*(random_matrix(kind, h, 136, place) for h in (40, 8)), strict=True)
    x, bias = target.randn(3, 136), target.randn(48)
    expected = x.cpu().double() @ torch.cat(weights).t() + bias.cpu()
    target.assert_close(target.run(multiply, x, parts, bias), expected)


def test_many_rows_and_a_slice_that_begins_inside_a_group(target, place):
    (_, values, scales, zeros, _), weight = random_matrix("awq-128", 16, 256, place)
    packing = Packing("awq", 16, 160, 1, 128, skip=96)
    x = target.randn(70, 160)
    y = target.run(multiply, x, [PackedMatrix(packing, values[96:], scales, zeros)], None)
    target.assert_close(y, x.cpu().double() @ weight[:, 96:].t())


def test_indices_that_are_out_of_range_read_only_the_groups(target, place):
    part, _ = random_matrix("gptq-act-order", 16, 64, place)
    part.indices[:4] = torch.tensor([-1, 4, 2**31 - 1, -(2**31)])
    assert target.run(multiply, target.randn(2, 64), [part], None).abs().max() < 10


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "w4a16-zeros", "fp8-blocks"])
def test_experts(target, place, kind):
    config = ExpertsConfig(count=3, top_k=2, width=40, normalizes=True)
    (gate_up, first), (down, second) = (
        random_stack(kind, *shape, place) for shape in [(6, 40, 64), (3, 64, 40)]
    )
    x, logits = target.randn(2, 64), target.randn(2, 3)
    expected = mixture(x, logits, None, first.view(3, -1, 64), second, 2, True)
    target.assert_close(target.run(through_experts, x, logits, config, gate_up, down), expected)

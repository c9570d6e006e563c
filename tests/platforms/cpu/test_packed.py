"""The packed matmul against the weights that were packed, at each instruction set."""

import pytest
import torch

from server.core.config import ExpertsConfig
from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedMatrix
from server.platforms.torch_ops.packed import TorchPackedKernels, dequantize
from tests.support.cpu_kernels import native_packed_kernels, unaligned
from tests.support.experts import mixture
from tests.support.packed import KINDS, random_matrix, random_stack


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def place(tensor):
    return unaligned(tensor, tensor.dtype)


def inputs(stream, rows, width):
    """Return random rows in each dtype that a matmul's input can have."""
    pairs = stream.library.instruction_set == "avx512_bf16"
    dtypes = [torch.float32, torch.bfloat16][: 1 + pairs]
    return [unaligned(torch.randn(rows, width), dtype) for dtype in dtypes]


def tolerance(kind, x):
    # From bfloat16, inputs are cut to 16-bit integers; with act-order, weights are rounded.
    coarse = 2e-2 if "act-order" in kind else 2e-5 if "fp8" in kind else 2e-4
    return coarse if x.dtype == torch.bfloat16 else 2e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "heights"), [(8, [8]), (200, [24, 8, 136]), (1152, [264, 64])], ids=str
)
def test_any_batch_and_threads_give_the_same_right_bits(streams, kind, width, heights):
    parts, weights = zip(*(random_matrix(kind, h, width, place) for h in heights), strict=True)
    one, three = (native_packed_kernels(streams[threads]).weight(parts) for threads in (1, 3))
    bias = unaligned(torch.randn(sum(heights)), torch.bfloat16)
    for x in inputs(streams[1], 21, width):
        y = three.matmul(x, bias)
        expected = x.double() @ torch.cat(weights).t() + bias
        torch.testing.assert_close(y.double(), expected, atol=tolerance(kind, x), rtol=0)
        for rows in (1, 2, 5, 8, 9):
            assert torch.equal(one.matmul(x[-rows:], bias), y[-rows:])
            assert torch.equal(three.matmul(x[:rows], None) + bias, y[:rows])


@pytest.mark.parametrize(
    "kind",
    ["awq-128", "gptq", "gptq-act-order", "w4a16-zeros", "fp8-by-row", "int8-by-row", "nvfp4"],
)
def test_wide_strips_give_each_row_the_bits_that_it_has_alone(streams, kind):
    """With AVX-512, one thread takes all of K from two rows on, and three threads split it."""
    part, weight = random_matrix(kind, 2312, 640, place)
    one, three = (native_packed_kernels(streams[threads]).weight([part]) for threads in (1, 3))
    for x in inputs(streams[1], 65, 640):
        alone = torch.cat([one.matmul(row[None], None) for row in x])
        expected = x.double() @ weight.t()
        torch.testing.assert_close(alone.double(), expected, atol=tolerance(kind, x), rtol=0)
        for rows in (2, 3, 4, 6, 8, 33, 64, 65):
            assert torch.equal(one.matmul(x[:rows], None), alone[:rows])
            assert torch.equal(three.matmul(x[-rows:], None), alone[-rows:])


@pytest.mark.parametrize("kind", ["awq", "gptq", "w4a16-zeros"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_scales_of_each_dtype(streams, kind, dtype):
    part, _ = random_matrix(kind, 136, 1152, place)
    part = part._replace(scales=unaligned(part.scales, dtype))
    matrix, x = native_packed_kernels(streams[1]).weight([part]), torch.randn(3, 1152)
    y, expected = matrix.matmul(x, None), x.double() @ dequantize(part).double().t()
    torch.testing.assert_close(y.double(), expected, atol=2e-5, rtol=0)
    assert torch.equal(matrix.matmul(x[:1], None), y[:1])


@pytest.mark.parametrize("kind", ["awq", "w4a16"])
def test_more_rows_and_outputs_than_the_kernel_takes_at_once(streams, kind):
    for rows, height, width in [(1100, 16, 32), (1, 17000, 32), (7, 17000, 32)]:
        part, weight = random_matrix(kind, height, width, place)
        x = torch.randn(rows, width)
        matrix = native_packed_kernels(streams[1]).weight([part])
        y = matrix.matmul(x, None)
        torch.testing.assert_close(y.double(), x.double() @ weight.t(), atol=2e-5, rtol=0)
        assert torch.equal(matrix.matmul(x[-1:], None), y[-1:])


@pytest.mark.parametrize("kind", ["awq-128", "gptq-v2-by-row", "w4a16-zeros"])
def test_inputs_of_any_size_and_those_that_are_not_finite(streams, kind):
    part, weight = random_matrix(kind, 128, 640, place)  # W4A16 has more groups than a vector
    matrix = native_packed_kernels(streams[1]).weight([part])
    for x in inputs(streams[1], 6, 640):
        x.mul_(torch.tensor([0, 1e-25, 1e25, 1, 1, 1])[:, None])
        x[3, 7], x[4, 300], x[5, 639] = 3000, torch.nan, -torch.inf
        y = torch.cat([matrix.matmul(row[None], None) for row in x])
        error = (y[:4] - x[:4].double() @ weight.t()).abs().amax(1)
        assert (error <= 1e-4 * x[:4].abs().amax(1).double()).all()
        assert not y[4:].isfinite().any()


def test_every_fp8_value(streams):
    values = torch.arange(256, dtype=torch.uint8).repeat_interleave(8).view(256, 8)
    values = values.view(torch.float8_e4m3fn)
    part = PackedMatrix(Packing("fp8", 256, 8, 256, 8), values, torch.ones(1, 1))
    weight = native_packed_kernels(streams[1]).weight([part])
    for x in inputs(streams[1], 8, 8):
        for rows in (1, 8):
            y = weight.matmul(x.copy_(torch.eye(8))[:rows], None)
            torch.testing.assert_close(y, values.float().t()[:rows], atol=0, rtol=0, equal_nan=True)


def test_every_nvfp4_scale(streams):
    scales = torch.arange(256, dtype=torch.uint8).view(256, 1).view(torch.float8_e4m3fn)
    ones = torch.full((256, 8), 0x22, dtype=torch.uint8)
    part = PackedMatrix(
        Packing("nvfp4", 256, 16, 1, 16), ones, scales, global_scale=torch.ones(1, 1)
    )
    weight = native_packed_kernels(streams[1]).weight([part])
    for rows in (1, 2):
        y = weight.matmul(torch.eye(16)[:rows], None)
        torch.testing.assert_close(y[0], scales.float()[:, 0], atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kind", ["gptq-act-order", "w4a16-act-order"])
def test_indices_that_are_out_of_range_read_only_the_groups(streams, kind):
    part, _ = random_matrix(kind, 16, 128, place)
    part.indices[:4] = torch.tensor([-1, 4, 2**31 - 1, -(2**31)])
    for kernels in (native_packed_kernels(streams[1]), TorchPackedKernels()):
        assert kernels.weight([part]).matmul(torch.ones(2, 128), None).abs().max() < 10


@pytest.mark.parametrize("kind", KINDS)
def test_torch_dequantizes_exactly(kind):
    part, weight = random_matrix(kind, 40, 200)
    assert torch.equal(dequantize(part), weight.float())


@pytest.mark.parametrize(
    "kind", ["awq", "gptq-act-order", "w4a16-zeros", "fp8-blocks", "int8-by-row", "nvfp4"]
)
def test_experts(streams, kind):
    config = ExpertsConfig(count=5, top_k=2, width=136, normalizes=True)
    gate_up, first = random_stack(kind, 10, 136, 576, place)
    down, second = random_stack(kind, 5, 576, 136, place)
    x, logits = torch.randn(30, 576), torch.randn(30, 5)
    experts = native_packed_kernels(streams[3]).experts(config, gate_up, down)
    y = experts(x, logits, None)
    expected = mixture(x, logits, None, first.view(5, -1, 576), second, 2, True)
    torch.testing.assert_close(y.double(), expected, atol=2e-5, rtol=0)
    assert torch.equal(experts(x[:1], logits[:1], None), y[:1])

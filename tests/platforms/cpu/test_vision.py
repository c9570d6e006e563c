"""The vision tower's C kernels against the torch reference, at each instruction set."""

import pytest
import torch

from server.core.config import VisionConfig
from server.core.protocol import Pixels
from server.core.vision_kernels import LayerNorm
from server.platforms.torch_ops.vision import TorchImageKernels
from tests.support.cpu_kernels import native_kernels, unaligned

ROUNDING = {torch.float32: 2e-5, torch.bfloat16: 8e-3}


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def randn(*shape, dtype=torch.float32):
    return unaligned(torch.randn(shape), dtype)


def assert_close(actual, expected, slack=1):
    tolerance = slack * ROUNDING[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def both(streams, dtype, rows=2, columns=3, head_dim=12, merge=2):
    """Return our kernels and the reference for an image of `rows` by `columns` tokens."""
    config = VisionConfig(
        depth=1,
        hidden_size=3 * head_dim,
        intermediate_size=1,
        num_heads=3,
        patch_size=3,
        temporal_patch_size=2,
        merge_size=merge,
        num_positions=25,
        rope_theta=50.0,
        image_token_id=0,
    )
    height, width = rows * config.token_pixels, columns * config.token_pixels
    rgb = torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy().tobytes()
    pixels = Pixels(
        height=height, width=width, rgb=rgb, scale=(0.01, 0.02, 0.03), offset=(-1, -2.5, 0.5)
    )
    arguments = config, pixels, randn(25, config.hidden_size, dtype=dtype)
    ours = native_kernels(streams[3], dtype).vision(*arguments)
    return ours, TorchImageKernels(*arguments, torch.float32)


@pytest.mark.parametrize(("rows", "columns", "merge"), [(1, 2, 1), (2, 3, 2), (5, 2, 3)])
def test_patches_and_positions(streams, dtype, rows, columns, merge):
    ours, reference = both(streams, dtype, rows, columns, merge=merge)
    patches = slice(merge**2, rows * columns * merge**2)
    assert_close(ours.patches(patches), reference.patches(patches))
    residual = randn(patches.stop - patches.start, 36)
    reference.add_positions(expected := residual.clone(), patches)
    ours.add_positions(residual, patches)
    assert_close(residual, expected)


@pytest.mark.parametrize("width", [2, 31, 577])
def test_layer_norm(streams, dtype, width):
    ours, reference = both(streams, dtype)
    norm = LayerNorm(randn(width, dtype=dtype), randn(width, dtype=dtype), 0.1)
    x = randn(37, width).add_(5)
    assert_close(ours.layer_norm(x, norm), reference.layer_norm(x, norm))


@pytest.mark.parametrize("tanh", [False, True])
def test_gelu(streams, dtype, tanh):
    ours, reference = both(streams, dtype)
    x = randn(41, 577).mul_(3)
    x[0, :4] = torch.tensor([0, -1e4, 1e4, -30])
    assert_close(ours.gelu(x, tanh=tanh), reference.gelu(x, tanh=tanh))


@pytest.mark.parametrize(
    ("rows", "columns", "head_dim", "merge"),
    [(1, 1, 4, 1), (5, 13, 12, 1), (4, 8, 64, 2), (7, 5, 72, 2)],
)
def test_attention(streams, dtype, rows, columns, head_dim, merge):
    ours, reference = both(streams, dtype, rows, columns, head_dim, merge)
    count, cut = rows * columns * merge**2, rows * merge**2
    qkv = randn(count, 9 * head_dim)
    reference.store_qkv(qkv, slice(0, count))
    ranges = [part for part in (slice(cut, count), slice(0, cut)) if part.start < part.stop]
    for patches in ranges:
        ours.store_qkv(qkv[patches], patches)
    for patches in ranges:
        assert_close(ours.attend(patches), reference.attend(patches), slack=2)


@pytest.mark.parametrize("sign", [-1, 1])
def test_attention_with_scores_far_from_zero(streams, dtype, sign):
    """One late key outweighs all the others, and the zeros that pad the keys get no weight."""
    ours, _ = both(streams, dtype, 1, 67, 4, 1)
    qkv, patches = torch.zeros(67, 3, 3, 4), slice(0, 67)
    qkv[:, 0, :, 0], qkv[:, 1, :, 0], qkv[:, 2] = 30, sign * 30, torch.randn(67, 3, 4)
    qkv[65, 1, :, 0] += 10  # In a single row of patches, RoPE does not turn this dimension.
    ours.store_qkv(qkv.flatten(1), patches)
    assert_close(ours.attend(patches), qkv[65, 2].flatten().expand(67, -1))

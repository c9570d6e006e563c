"""Compiles the kernels for experts and quantized weights."""

import pytest
import torch

from server.core.config import ExpertsConfig
from server.platforms.cuda.kernels import ROW_RANGES
from server.platforms.cuda.kernels.quantize import quantize_fp8
from server.platforms.cuda.packed import TritonPackedKernels
from tests.support.cuda_compile import SHARED_MEMORY, compile_for, variants_of
from tests.support.packed import KINDS, random_matrix, random_stack
from tests.support.triton_experts import routed_experts

EVERY_RANGE = [*ROW_RANGES, ROW_RANGES[-1] + 1]


def launch_experts(tokens, arch=90):
    """Launch the experts of Qwen3-30B-A3B, plus a shared expert."""
    x = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")
    gate_up, down = x.new_empty(128, 1536, 2048), x.new_empty(128, 2048, 768)
    routed_experts(x, x.new_empty(tokens, 129), x, gate_up, down, 8, True)


def launch_packed(kind, tokens, arch=90, heights=(128,), width=256, dtype=torch.bfloat16):
    parts = [random_matrix(kind, height, width)[0] for height in heights]
    weight = TritonPackedKernels(divmod(arch, 10)).weight(parts)
    weight.matmul(torch.zeros(tokens, width, dtype=dtype), None)


def launch_packed_experts(kind, tokens, arch):
    config = ExpertsConfig(count=2, top_k=2, width=128, normalizes=True)
    stacks = (random_stack(kind, count, 128, 128)[0] for count in (4, 2))
    x = torch.empty(tokens, 128, dtype=torch.bfloat16)
    TritonPackedKernels(divmod(arch, 10)).experts(config, *stacks)(x, x[:, :2], None)


def test_4_bit_matrices_of_any_size_share_their_kernels():
    sizes = [(1, (128,), 256), (7, (384, 128, 128), 512), (16, (128, 128), 1024)]
    variants = {
        v for n, *size in sizes for v in variants_of(launch_packed, "awq-128", n, 90, *size)
    }
    assert len(variants) == 2  # the second adds up the splits


@pytest.mark.parametrize(
    ("kind", "arch"),
    [
        pytest.param(
            kind, arch, marks=pytest.mark.exhaustive if (kind, arch) != ("awq-128", 90) else ()
        )
        for kind in ("awq-128", "gptq-128", "w4a16", "fp8-blocks", "int8-by-row")
        for arch in SHARED_MEMORY
    ],
)
def test_weights_are_unpacked_in_the_tensor_cores_registers(kind, arch):
    """Whether Triton sends the unpacked tile through shared memory depends on small details."""
    variant, _ = variants_of(launch_packed, kind, 1, arch)
    (binary,), tile = compile_for(arch, [variant]), dict(variant.constants)
    assert ("wgmma" if arch == 90 else "mma.sync") in binary.asm["ptx"]
    assert f"memdesc<{tile['BLOCK_N']}x{tile['BLOCK_K']}xbf16" not in binary.asm["ttgir"]
    assert ("cvt.rn.f16x2.e4m3x2" in binary.asm["ptx"]) == (kind == "fp8-blocks" and arch > 80)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_MEMORY)
@pytest.mark.parametrize("kind", KINDS)
def test_each_packed_layout_compiles_for_every_step(arch, kind):
    launches = launch_packed, launch_packed_experts
    variants = {v for f in launches for n in EVERY_RANGE for v in variants_of(f, kind, n, arch)}
    assert sum("mma" in binary.asm["ptx"] for binary in compile_for(arch, variants)) >= 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["awq-128", "fp8-blocks"])
def test_only_16_bit_types_are_multiplied_on_tensor_cores(kind, dtype):
    matmul, _ = compile_for(90, variants_of(launch_packed, kind, 64, dtype=dtype))
    assert ("mma" in matmul.asm["ptx"]) == (dtype == torch.float16)


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=pytest.mark.exhaustive) for arch in (80, 89)] + [90]
)
def test_experts_have_one_tile_for_decode_and_one_for_prefill(arch):
    variants = {
        v for tokens in (1, 7, *EVERY_RANGE) for v in variants_of(launch_experts, tokens, arch)
    }
    assert len(variants) == 7
    assert sum("mma" in binary.asm["ptx"] for binary in compile_for(arch, variants)) == 4


def test_quantization_has_one_variant_for_rows_and_one_for_blocks():
    variants = set()
    for tokens, width in [(1, 4096), (7, 12288), (256, 4096)]:
        x = torch.empty(tokens, width, dtype=torch.bfloat16)
        for groups in (1, width // 128):
            variants.update(variants_of(quantize_fp8, x, groups, tokens + -tokens % 4))
    assert len(variants) == 2
    assert all("cvt.rn.satfinite.e4m3x2" in b.asm["ptx"] for b in compile_for(90, variants))

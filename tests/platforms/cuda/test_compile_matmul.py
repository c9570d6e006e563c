"""Compiles the kernels for experts and quantized weights."""

import pytest
import torch

from server.platforms.cuda.kernels.packed import packed_expert_matmul, packed_matmul
from server.platforms.cuda.kernels.quantize import quantize_fp8
from tests.support.cuda_compile import SHARED_MEMORY, compile_for, variants_of
from tests.support.packed import random_matrix
from tests.support.triton_experts import routed_experts


def launch_experts(tokens=1):
    """Launch the experts of Qwen3-30B-A3B, plus a shared expert."""
    x = torch.empty(tokens, 2048, dtype=torch.bfloat16)
    gate_up, down = x.new_empty(128, 1536, 2048), x.new_empty(128, 2048, 768)
    routed_experts(x, x.new_empty(tokens, 129), x, gate_up, down, 8, True)


def launch_packed(kind="awq-128", tokens=1, height=128, width=256):
    x = torch.empty(tokens, width, dtype=torch.bfloat16)
    packed_matmul(x, random_matrix(kind, height, width)[0], x.new_empty(tokens, height))


def test_4_bit_matrices_of_any_size_share_a_kernel():
    sizes = [(1, 128, 256), (7, 384, 512), (16, 128, 1024)]
    (variant,) = {v for size in sizes for v in variants_of(launch_packed, "awq-128", *size)}
    assert "mma" in compile_for(90, [variant])[0].asm["ptx"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_MEMORY)
@pytest.mark.parametrize("kind", ["awq-128", "gptq", "gptq-act-order", "w4a16", "fp8-blocks"])
def test_each_packed_layout_compiles_for_prefill_and_for_experts(arch, kind):
    x, members = torch.empty(1, 256, dtype=torch.bfloat16), torch.empty(1, 1).int()
    stack = random_matrix(kind, 128, 256)[0]
    variants = variants_of(launch_packed, kind, 256)
    variants += variants_of(packed_expert_matmul, x, members, members[0], 1, stack, 1)
    assert all("mma" in binary.asm["ptx"] for binary in compile_for(arch, variants))


def test_experts_compile_once_and_use_tensor_cores():
    variants = {v for tokens in (1, 7, 16, 256) for v in variants_of(launch_experts, tokens)}
    assert len(variants) == 6  # two are matmuls, and one is SiLU
    for binary in compile_for(90, variants):
        assert binary.name != "_expert_matmul_kernel" or "wgmma" in binary.asm["ptx"]


def test_quantization_has_one_variant_for_rows_and_one_for_blocks():
    variants = set()
    for tokens, width in [(1, 4096), (7, 12288), (256, 4096)]:
        x = torch.empty(tokens, width, dtype=torch.bfloat16)
        for groups in (1, width // 128):
            variants.update(variants_of(quantize_fp8, x, groups, tokens + -tokens % 4))
    assert len(variants) == 2
    assert all("cvt.rn.satfinite.e4m3x2" in b.asm["ptx"] for b in compile_for(90, variants))

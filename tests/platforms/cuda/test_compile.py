"""Compiles the kernels through Triton's own launch path, which needs no GPU."""

import pkgutil
import re
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights, LoraWeights
from server.layers.delta_net import state_sizes
from server.platforms.cuda import kernels
from server.platforms.cuda.kernels.attention import decode_attention, prefill_attention
from server.platforms.cuda.kernels.delta_net import delta_rule
from server.platforms.cuda.kernels.fused import add_rms_norm, rope_and_store, silu_mul
from server.platforms.cuda.kernels.lora import add_lora
from server.platforms.cuda.kernels.packed import packed_expert_matmul, packed_matmul
from server.platforms.cuda.kernels.quantize import quantize_fp8
from tests.support.packed import random_matrix
from tests.support.triton_experts import routed_experts

# The shared memory per block, by compute capability. sm_80 is between the two.
SHARED_MEMORY = {89: 99 << 10, 90: 227 << 10}


@pytest.fixture
def compile_for(monkeypatch, tmp_path_factory):
    """Make each launch compile instead, and return the list that collects the binaries."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    run = jit.JITFunction.run

    def patch(capability):
        binaries = []
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def compile_only(kernel, *args, **options):
            binaries.append(run(kernel, *args, **options | {"warmup": True}))

        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(jit.JITFunction, "run", compile_only)
        return binaries

    return patch


def launch_layer(
    capability=90, dtype=torch.bfloat16, head_dim=128, batch=1, tokens=1, width=1, window=0
):
    """Launch a Qwen3-8B layer. Index tensors are slices of one buffer, at any alignment."""
    sizes = [batch, batch + 1, tokens, batch * width]
    lengths, starts, slots, table = torch.empty(batch + sum(sizes)).int()[batch:].split(sizes)
    table = table.view(batch, width)
    x, weight = torch.empty(tokens, 4096, dtype=dtype), torch.empty(4096, dtype=dtype)
    qkv, cache = x.new_empty(tokens, 48, head_dim), x.new_empty(16 * width, 16, head_dim)
    cos, head_weight = torch.empty(tokens, head_dim // 2), x.new_empty(head_dim)

    rope_and_store(qkv, cos, cos, cache, slots, 32, head_weight, head_weight, 1e-6)
    decode_attention(qkv[:batch, :32], cache, table, lengths, 16, window)
    prefill_attention(
        qkv[:, :32], cache, table, lengths, starts, tokens, 16, divmod(capability, 10), window
    )
    add_rms_norm(x, x, weight, 1e-6)
    silu_mul(x.new_empty(tokens, 2 * 12288))
    for width in (4096, 12288) if dtype == torch.bfloat16 else ():
        for groups in (1, width // 128):
            quantize_fp8(x.new_empty(tokens, width), groups, tokens + -tokens % 4)


def launch_experts(tokens=1):
    """Launch the experts of Qwen3-30B-A3B, plus a shared expert."""
    x = torch.empty(tokens, 2048, dtype=torch.bfloat16)
    gate_up, down = x.new_empty(128, 1536, 2048), x.new_empty(128, 2048, 768)
    routed_experts(x, x.new_empty(tokens, 129), x, gate_up, down, 8, True)


def launch_lora(tokens=1, width=4096, edges=(0, 4096, 5120, 6144)):
    """Launch LoRA with index tensors that are slices of one buffer, at any alignment."""
    x, parts = torch.empty(tokens, width, dtype=torch.bfloat16), len(edges) - 1
    slots, ranks, on_device = torch.empty(2 * tokens + 28).int()[tokens:].split([tokens, 24, 4])
    a, b = x.new_empty(8, parts, 64, width), x.new_empty(8, 64, edges[-1])
    weights = LoraWeights(a, b, ranks.view(8, 3), on_device, edges)
    add_lora(slots, x, x.new_empty(tokens, edges[-1]), weights)


def launch_packed(kind="awq-128", tokens=1, height=128, width=256):
    x = torch.empty(tokens, width, dtype=torch.bfloat16)
    packed_matmul(x, random_matrix(kind, height, width)[0], x.new_empty(tokens, height))


def assert_fit_tensor_cores(binaries):
    for binary in binaries:
        assert "mma" in binary.asm["ptx"]
        assert binary.metadata.shared <= min(SHARED_MEMORY.values())


def test_4_bit_matrices_of_any_size_share_a_kernel(compile_for):
    binaries = compile_for(90)
    for tokens, height, width in [(1, 128, 256), (7, 384, 512), (16, 128, 1024)]:
        launch_packed("awq-128", tokens, height, width)
    assert len({binary.hash for binary in binaries}) == 1
    assert_fit_tensor_cores(binaries)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("kind", ["awq-128", "gptq", "gptq-act-order", "w4a16", "fp8-blocks"])
def test_each_packed_layout_compiles_for_prefill_and_for_experts(compile_for, capability, kind):
    binaries = compile_for(capability)
    launch_packed(kind, 256)
    x, members = torch.empty(1, 256, dtype=torch.bfloat16), torch.empty(1, 1).int()
    packed_expert_matmul(x, members, members[0], 1, random_matrix(kind, 128, 256)[0], 1)
    assert_fit_tensor_cores(binaries)


def launch_delta_net(decodes=1, chunks=0):
    """Launch Qwen3.5-9B's delta net. Index tensors are slices of one buffer, at any alignment."""
    net = DeltaNetConfig(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
    tokens, sequences = decodes + 5 * chunks, decodes + chunks
    qkvz, vector = torch.empty(tokens, 12288, dtype=torch.bfloat16), torch.empty(128)
    weights = DeltaWeights(net, qkvz.new_empty(8192, 1, 4), vector, vector, vector, 1e-6)
    sizes = [tokens, sequences, tokens, chunks + 1]
    _, reads, writes, starts = torch.zeros(sum(sizes), dtype=torch.int32).split(sizes)
    states, ba = torch.empty(1, sum(state_sizes(net))), qkvz.new_empty(tokens, 64)
    delta_rule(weights, qkvz, ba, states, reads, writes, starts if chunks else None)


@pytest.mark.parametrize("capability", [pytest.param(89, marks=pytest.mark.slow), 90])
def test_the_delta_net_compiles_once_whatever_the_step(compile_for, capability):
    binaries = compile_for(capability)
    for decodes, chunks in [(1, 0), (16, 0), (0, 1), (3, 16)]:
        launch_delta_net(decodes, chunks)
    assert len({binary.hash for binary in binaries}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_rope_compiles_for_part_of_a_head(compile_for, capability):
    binaries, cos = compile_for(capability), torch.empty(1, 32)
    qkv, slots = torch.empty(1, 12, 256, dtype=torch.bfloat16), torch.empty(1).int()
    rope_and_store(qkv, cos, cos, qkv[:, :4], slots, 8, qkv[0, 0], qkv[0, 0], 1e-6, 1.0)
    assert [binary.name for binary in binaries] == ["_rope_and_store_kernel"]


def test_adapters_compile_once_for_all_layers_with_wide_loads(compile_for):
    binaries = compile_for(90)
    for tokens in (1, 7, 16):
        launch_lora(tokens)
        launch_lora(tokens, 12288, (0, 4096))
    assert len({binary.hash for binary in binaries}) == 2
    for binary in binaries[:2]:
        assert "mma" in binary.asm["ptx"]
        assert not re.search(r"(ld|st)\.global\.[bu]16", binary.asm["ptx"])
        assert binary.metadata.shared <= min(SHARED_MEMORY.values())


def test_experts_compile_once_for_tensor_cores_and_fit_any_card(compile_for):
    binaries = compile_for(90)
    for tokens in (1, 7, 16, 256):
        launch_experts(tokens)
    assert len({binary.hash for binary in binaries}) == 6  # two are matmuls, and one is SiLU
    for matmul in (binary for binary in binaries if binary.name == "_expert_matmul_kernel"):
        assert "wgmma" in matmul.asm["ptx"]
        assert matmul.metadata.shared <= min(SHARED_MEMORY.values())


@pytest.mark.slow
def test_attention_compiles_with_a_window(compile_for):
    binaries = compile_for(89)
    launch_layer(89, window=4096)
    assert 0 < max(binary.metadata.shared for binary in binaries) <= SHARED_MEMORY[89]


def test_every_kernel_is_launched_here(compile_for):
    binaries = compile_for(90)
    launch_layer()
    launch_experts()
    launch_lora()
    launch_packed()
    launch_delta_net()
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    names = {name for module in modules for name in vars(import_module(module.name))}
    assert {binary.name for binary in binaries} == {n for n in names if n.endswith("_kernel")}


def test_each_kernel_compiles_once_whatever_the_step(compile_for):
    binaries = compile_for(90)
    launch_layer()
    first_step = {binary.hash for binary in binaries}
    for batch, tokens, width in [(2, 16, 16), (3, 7, 5), (4, 33, 2560), (256, 256, 64)]:
        launch_layer(batch=batch, tokens=tokens, width=width)
    assert len(first_step) == 8  # quantization has one for rows and one for blocks
    assert {binary.hash for binary in binaries} == first_step


def test_kernels_use_hoppers_tensor_cores_and_its_fp8_cast(compile_for):
    binaries = compile_for(90)
    launch_layer()
    ptx = {binary.name: binary.asm["ptx"] for binary in binaries}
    assert "wgmma" in ptx["_prefill_kernel"]
    assert "mma.sync" in ptx["_decode_kernel"]
    assert "cvt.rn.satfinite.e4m3x2" in ptx["_quantize_kernel"]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_attention_computes_on_one_tile_while_the_next_is_copied(compile_for, capability):
    binaries = compile_for(capability)
    launch_layer(capability)
    ptx = {binary.name: binary.asm["ptx"] for binary in binaries}
    for name in ("_prefill_kernel", "_decode_kernel"):
        # Each wait says how many groups of copies may stay in flight. The last follows the loop.
        *waits, _ = map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx[name]))
        assert min(waits) > 0, name


def test_float32_is_not_rounded_to_tf32(compile_for):
    binaries = compile_for(90)
    launch_layer(90, torch.float32, head_dim=16)
    assert [binary.name for binary in binaries if "tf32" in binary.asm["ptx"]] == []


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [(90, torch.bfloat16, 128), (89, torch.bfloat16, 128), (89, torch.float16, 256)],
    ids=str,
)
def test_tiles_fit_in_shared_memory(compile_for, capability, dtype, head_dim):
    binaries = compile_for(capability)
    launch_layer(capability, dtype, head_dim)
    assert 0 < max(binary.metadata.shared for binary in binaries) <= SHARED_MEMORY[capability]

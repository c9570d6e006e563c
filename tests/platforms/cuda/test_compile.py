"""Compiles the kernels of a dense layer, and those of adapters."""

import re

import pytest
import torch

from server.core.kernels import ExpertsLora, LoraWeights, SavedMatrices
from server.platforms.cuda.kernels.fused import add_rms_norm, rope_and_store, silu_mul
from server.platforms.cuda.kernels.lora import TritonLora, add_lora
from tests.support.cuda_compile import compile_for, variants_of
from tests.support.triton_attention import decode_attention, prefill_attention
from tests.support.triton_experts import routed_experts


def launch_layer(arch=90, dtype=torch.bfloat16, head_dim=128, batch=1, tokens=1, width=1, window=0):
    """Launch a Qwen3-8B layer. Index tensors are slices of one buffer, at any alignment."""
    sizes = [batch, batch + 1, tokens, batch * width]
    lengths, starts, slots, table = torch.empty(batch + sum(sizes)).int()[batch:].split(sizes)
    table = table.view(batch, width)
    x, weight = torch.empty(tokens, 4096, dtype=dtype), torch.empty(4096, dtype=dtype)
    qkv, cache = x.new_empty(tokens, 48, head_dim), x.new_empty(16 * width, 16, head_dim)
    cos, head_weight = torch.empty(tokens, head_dim // 2), x.new_empty(head_dim)

    rope_and_store(qkv, cos, cos, cache, slots, 32, head_weight, head_weight, 1e-6)
    decode_attention(qkv[:batch, :32], cache, table, lengths, window)
    prefill_attention(qkv[:, :32], cache, table, lengths, window, starts, tokens, divmod(arch, 10))
    add_rms_norm(x, x, weight, 1e-6)
    silu_mul(x.new_empty(tokens, 2 * 12288))


def launch_lora(tokens=1, width=4096, edges=(0, 4096, 5120, 6144)):
    """Launch LoRA with index tensors that are slices of one buffer, at any alignment."""
    x, parts = torch.empty(tokens, width, dtype=torch.bfloat16), len(edges) - 1
    slots, ranks, on_device = torch.empty(2 * tokens + 28).int()[tokens:].split([tokens, 24, 4])
    a, b = x.new_empty(8, parts, 64, width), x.new_empty(8, 64, edges[-1])
    weights = LoraWeights(a, b, ranks.view(8, 3), on_device, edges)
    add_lora(slots, x, x.new_empty(tokens, edges[-1]), weights)


def launch_large_adapters(tokens, dtype):
    """Adapt the embedding, the head and the experts of Qwen3-30B-A3B, with two slots of rank 16."""
    x, tables = torch.empty(tokens, 2048, dtype=dtype), torch.empty(3 * tokens + 8).int()[tokens:]
    slots, ids, ranks, is_present = tables.split([tokens, tokens, 6, 2])

    def weights(entries, rank, width, height):
        a, b = x.new_empty(entries, 1, rank, width), x.new_empty(entries, rank, height)
        return LoraWeights(a, b, ranks.view(2, 3), ranks, (0, height))

    kernels, saved = TritonLora(slots), SavedMatrices(x.new_empty(2, 151936, 2048), is_present)
    kernels.replace_embedding(ids, x, saved, 0)
    kernels.add_embedding(ids, x, weights(2, 16, 151936, 2048), 0)
    kernels.replace_logits(x, x.new_empty(tokens, 151936), saved)
    lora = ExpertsLora(slots, weights(256, 32, 2048, 1536), weights(256, 16, 768, 2048))
    experts = x.new_empty(128, 1536, 2048), x.new_empty(128, 2048, 768)
    routed_experts(x, x.new_empty(tokens, 128), None, *experts, 8, True, lora)


def ptx_of_layer(arch, *args, **kwargs):
    binaries = compile_for(arch, variants_of(launch_layer, arch, *args, **kwargs))
    return {binary.name: binary.asm["ptx"] for binary in binaries}


def test_each_kernel_has_one_variant_whatever_the_step():
    first_step = variants_of(launch_layer)
    assert len(first_step) == 6
    for batch, tokens, width in [(2, 16, 16), (3, 7, 5), (4, 33, 2560), (256, 256, 64)]:
        assert variants_of(launch_layer, batch=batch, tokens=tokens, width=width) == first_step


def test_attention_uses_hoppers_tensor_cores():
    ptx = ptx_of_layer(90)
    assert "wgmma" in ptx["_prefill_kernel"]
    assert "mma.sync" in ptx["_decode_kernel"]


@pytest.mark.parametrize("arch", [80, 89, 90])
def test_attention_computes_on_one_tile_while_the_next_is_copied(arch):
    ptx = ptx_of_layer(arch)
    for name in ("_prefill_kernel", "_decode_kernel"):
        # Each wait says how many groups of copies may stay in flight. The last follows the loop.
        *waits, _ = map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx[name]))
        assert min(waits) > 0, name


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.exhaustive), 89])
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8)], ids=["Qwen2.5-7B", "Qwen3-14B"])
def test_prefill_spills_nothing_when_a_group_of_heads_is_not_a_power_of_two(arch, heads, kv_heads):
    q, index = torch.empty(1, heads, 128, dtype=torch.bfloat16), torch.empty(2).int()
    arguments = q, q.new_empty(16, 2 * kv_heads, 128), index[None], index[:1], 0, index, 1
    variants = variants_of(prefill_attention, *arguments, divmod(arch, 10))
    assert [binary.name for binary in compile_for(arch, variants)] == ["_prefill_kernel"]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16, "head_dim": 256},
        pytest.param({"window": 4096}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_wide_heads_and_windows_fit_the_smallest_shared_memory(options):
    assert "mma" in ptx_of_layer(89, **options)["_prefill_kernel"]


def test_float32_is_not_rounded_to_tf32():
    ptx = ptx_of_layer(90, torch.float32, head_dim=16)
    assert [name for name in ptx if "tf32" in ptx[name]] == []


def test_rope_compiles_for_part_of_a_head():
    qkv, slots = torch.empty(1, 12, 256, dtype=torch.bfloat16), torch.empty(1).int()
    cos, norm = torch.empty(1, 32), qkv[0, 0]
    variants = variants_of(
        rope_and_store, qkv, cos, cos, qkv[:, :4], slots, 8, norm, norm, 1e-6, 1.0
    )
    assert [binary.name for binary in compile_for(90, variants)] == ["_rope_and_store_kernel"]


def test_adapters_compile_once_for_all_layers_with_wide_loads():
    variants = set()
    for tokens in (1, 7, 16):
        variants.update(variants_of(launch_lora, tokens))
        variants.update(variants_of(launch_lora, tokens, 12288, (0, 4096)))
    assert len(variants) == 2
    for binary in compile_for(90, variants):
        assert "mma" in binary.asm["ptx"]
        assert not re.search(r"(ld|st)\.global\.[bu]16", binary.asm["ptx"])


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        (90, torch.bfloat16),
        pytest.param(80, torch.bfloat16, marks=pytest.mark.exhaustive),
        pytest.param(89, torch.float16, marks=pytest.mark.exhaustive),
        pytest.param(89, torch.float32, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_large_adapters_compile_once_for_any_step(arch, dtype):
    variants = variants_of(launch_large_adapters, 1, dtype)
    assert variants_of(launch_large_adapters, 7, dtype) == variants
    # CI has time only for the adapters' own kernels.
    own = r"_(replace_\w+|add_embedding|\w+_experts)_kernel"
    chosen = [
        variant for variant in variants if re.fullmatch(own, variant.kernel.function.__name__)
    ]
    assert len(chosen) == 7
    if arch != 90:
        chosen = variants + variants_of(launch_large_adapters, 1024, dtype)
    compile_for(arch, chosen)

"""Compiles the delta net."""

import re

import pytest
import torch

from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights
from server.layers.delta_net import state_sizes
from server.platforms.cuda.kernels.delta_net import delta_rule
from server.platforms.cuda.kernels.gates import sigmoid_mul, split_gates
from tests.support.cuda_compile import compile_for, variants_of

EXHAUSTIVE = pytest.mark.exhaustive
ARCHS = [*(pytest.param(arch, marks=EXHAUSTIVE) for arch in (80, 89)), 90]


def launch_delta_net(arch, decodes, chunks, value_heads=32, dtype=torch.bfloat16, key_dim=128):
    """Launch Qwen3.5's delta net. Index tensors are slices of one buffer, at any alignment."""
    sizes = {"value_heads": value_heads, "key_dim": key_dim}
    net = DeltaNetConfig(key_heads=16, value_dim=128, taps=4, **sizes)
    tokens, sequences = decodes + 5 * chunks, decodes + chunks
    qkvz = torch.empty(tokens, net.channels + 128 * value_heads, dtype=dtype)
    weights = DeltaWeights(net, qkvz.new_empty(net.channels, 1, 4), *torch.empty(3, 128), 1e-6)
    sizes = [tokens, sequences, tokens, chunks + 1]
    _, reads, writes, starts = torch.zeros(sum(sizes), dtype=torch.int32).split(sizes)
    states, ba = torch.empty(1, sum(state_sizes(net))), qkvz.new_empty(tokens, 2 * value_heads)
    indices = reads, writes, starts if chunks else None
    delta_rule(divmod(arch, 10), weights, qkvz, ba, states, *indices)


def test_the_delta_net_has_the_same_variants_whatever_the_step():
    steps = [(1, 0), (16, 0), (0, 1), (3, 16), (0, 64)]
    assert len({v for step in steps for v in variants_of(launch_delta_net, 90, *step)}) == 6


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("value_heads", [pytest.param(16, marks=EXHAUSTIVE), 32], ids=["2B", "9B"])
def test_prefill_uses_tensor_cores_and_nothing_spills(arch, value_heads):
    binaries = compile_for(arch, variants_of(launch_delta_net, arch, 1, 1, value_heads))
    instruction = "wgmma" if arch == 90 else "mma.sync"
    names = [binary.name for binary in binaries if instruction in binary.asm["ptx"]]
    assert names == ["_solve_kernel", "_chunked_rule_kernel"]


@EXHAUSTIVE
def test_a_float32_prefill_is_not_rounded_to_tf32():
    binaries = compile_for(89, variants_of(launch_delta_net, 89, 0, 1, 32, torch.float32))
    assert [binary.name for binary in binaries if "mma" in binary.asm["ptx"]] == []


@EXHAUSTIVE
def test_the_longest_keys_that_a_config_may_have_fit_any_gpu():
    compile_for(89, variants_of(launch_delta_net, 89, 0, 1, key_dim=512))


@pytest.mark.parametrize("arch", ARCHS)
def test_attentions_gates_move_whole_vectors(arch):
    projected = torch.empty(3, 40 * 256, dtype=torch.bfloat16)
    gates = projected.new_empty(3, 16 * 256)
    variants = variants_of(split_gates, projected, 16, 256) + variants_of(sigmoid_mul, gates, gates)
    for binary in compile_for(arch, variants):
        assert set(re.findall(r"(?:ld|st)\.global\.(\w+)", binary.asm["ptx"])) == {"v4"}

"""Compiles the delta net."""

import pytest
import torch

from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights
from server.layers.delta_net import state_sizes
from server.platforms.cuda.kernels.delta_net import delta_rule
from tests.support.cuda_compile import compile_for, variants_of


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


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.exhaustive), 89, 90])
def test_the_delta_net_compiles_once_whatever_the_step(arch):
    steps = [(1, 0), (16, 0), (0, 1), (3, 16)]
    variants = {v for step in steps for v in variants_of(launch_delta_net, *step)}
    assert len(compile_for(arch, variants)) == 3

"""The delta net and attention's gates, at the shapes of Qwen3.5-2B and -9B.

Torch has no delta net. A prefill is timed beside the recurrent kernels, which take its tokens as
one chain of decodes.
"""

from functools import partial

import torch

from benchmarks.gpu.workload import Benchmark, Sweep, Workload, int32, randn
from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights
from server.layers.delta_net import state_sizes
from server.platforms.cuda.kernels import delta_decode, delta_prefill, gates
from server.platforms.cuda.kernels.delta_net import delta_rule
from server.platforms.torch_ops.hybrid import TorchHybrid


def _layer(batch, tokens, value_heads, key_heads, dim):
    """Return `delta_rule` with all but its indices, and the bytes that it must move."""
    net = DeltaNetConfig(
        key_heads=key_heads, value_heads=value_heads, key_dim=dim, value_dim=dim, taps=4
    )
    a_log, dt_bias, norm = (randn(n, dtype=torch.float32) for n in (value_heads, value_heads, dim))
    weights = DeltaWeights(net, randn(net.channels, 1, net.taps), a_log - 3, dt_bias, norm, 1e-6)
    qkvz, ba = randn(tokens, net.channels + value_heads * dim), randn(tokens, 2 * value_heads)
    states = randn(2 * batch + 1, sum(state_sizes(net)), dtype=torch.float32)
    nbytes = qkvz.nbytes + states[1:].nbytes + 2 * tokens * value_heads * dim
    return partial(
        delta_rule, torch.cuda.get_device_capability(), weights, qkvz, ba, states
    ), nbytes


def decode(batch, value_heads, key_heads=16, dim=128):
    layer, nbytes = _layer(batch, batch, value_heads, key_heads, dim)
    reads = int32(range(1, batch + 1))
    return Workload({"ours": partial(layer, reads, reads + batch, None)}, nbytes)


def prefill(batch, length, value_heads, key_heads=16, dim=128):
    layer, nbytes = _layer(batch, batch * length, value_heads, key_heads, dim)
    chains, writes = torch.full((batch, length), -1), torch.zeros(batch, length)
    chains[:, 0] = reads = torch.arange(1, batch + 1)
    writes[:, -1] = reads + batch
    writes, starts = int32(writes.flatten()), int32(range(0, batch * length + 1, length))
    calls = {"ours": partial(layer, int32(reads), writes, starts)}
    calls["recurrent"] = partial(layer, int32(chains.flatten()), writes, None)
    return Workload(calls, nbytes)


def _gate(kernels, projected, attended, heads, head_dim):
    kernels.sigmoid_mul(kernels.split_gates(projected, heads, head_dim)[1], attended)


def attention_gates(tokens, heads=16, kv_heads=4, head_dim=256):
    projected = randn(tokens, 2 * (heads + kv_heads) * head_dim)
    inputs = projected, randn(tokens, heads * head_dim), heads, head_dim
    calls = {"ours": partial(_gate, gates, *inputs)}
    calls["torch"] = partial(_gate, TorchHybrid(), *inputs)
    return Workload(calls, 2 * projected.nbytes + 3 * inputs[1].nbytes)


DECODES = [{"batch": batch, "value_heads": 32} for batch in (1, 8, 64)]
PREFILLS = [
    {"batch": batch, "length": length, "value_heads": value_heads}
    for value_heads in (16, 32)
    for batch, length in [(1, 256), (1, 4096), (8, 512)]
]
SMALL = {"batch": 2, "value_heads": 2, "key_heads": 1, "dim": 16}
DECODE_GRID = {"columns": [4, 8, 16, 32], "warps": [1, 2, 4]}
PREFILL_GRIDS = [
    {"columns": [16, 32, 64], "warps": [4, 8], "stages": [2, 3]},
    {"tokens": [32], "solve_warps": [2, 4], "stages": [3]},
    {"solve_warps": [8]},
    {"conv_tokens": [16, 32], "conv_warps": [2, 4, 8]},
]
DECODE_SWEEPS = [Sweep(delta_decode.TILES, "recurrent", [DECODE_GRID], DECODES)]
PREFILL_SWEEPS = [Sweep(delta_prefill.TILES, "hopper", PREFILL_GRIDS, PREFILLS)]
BENCHMARKS = [
    Benchmark("delta net decode", decode, DECODES, SMALL, DECODE_SWEEPS),
    Benchmark("delta net prefill", prefill, PREFILLS, SMALL | {"length": 8}, PREFILL_SWEEPS),
    Benchmark("attention gates", attention_gates, [{"tokens": 1}, {"tokens": 4096}], {"tokens": 2}),
]

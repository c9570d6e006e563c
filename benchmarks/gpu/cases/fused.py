"""The fused kernels at Qwen3-8B's sizes, beside the same arithmetic in torch's operators."""

from functools import partial

import torch
from torch.nn.functional import rms_norm, silu

from benchmarks.gpu.workload import Benchmark, Workload, int32, randn
from server.platforms.cuda.kernels import fused

EPS = 1e-6


def _torch_add_rms_norm(x, residual, weight):
    return rms_norm(residual.add_(x), weight.shape, weight, EPS)


def add_rms_norm(rows, size=4096):
    inputs = randn(rows, size), randn(rows, size), randn(size)
    calls = {"ours": partial(fused.add_rms_norm, *inputs, EPS)}
    return Workload(calls | {"torch": partial(_torch_add_rms_norm, *inputs)}, 4 * inputs[0].nbytes)


def _torch_silu_mul(gate_up):
    gate, up = gate_up.chunk(2, 1)
    return silu(gate).mul_(up)


def silu_mul(rows, size=12288):
    gate_up = randn(rows, 2 * size)
    calls = {"ours": partial(fused.silu_mul, gate_up), "torch": partial(_torch_silu_mul, gate_up)}
    return Workload(calls, gate_up.nbytes * 3 // 2)


def _torch_rope_and_store(qkv, cos, sin, cache, slot_mapping, heads, weight):
    q_and_k = qkv[:, : heads + cache.shape[1] // 2]
    low, high = rms_norm(q_and_k, weight.shape, weight, EPS).chunk(2, 2)
    cos, sin = cos[:, None], sin[:, None]
    q_and_k.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), 2))
    cache.index_copy_(0, slot_mapping.long(), qkv[:, heads:])


def rope_and_store(rows, heads=32, kv_heads=8, head_dim=128):
    qkv, cache = randn(rows, heads + 2 * kv_heads, head_dim), randn(rows, 2 * kv_heads, head_dim)
    angles, weight = randn(rows, head_dim // 2, dtype=torch.float32), randn(head_dim)
    inputs = qkv, angles.cos(), angles.sin(), cache, int32(torch.randperm(rows)), heads, weight
    calls = {"ours": partial(fused.rope_and_store, *inputs, weight, EPS)}
    return Workload(calls | {"torch": partial(_torch_rope_and_store, *inputs)}, 2 * qkv.nbytes)


SHAPES = [{"rows": rows} for rows in (1, 256, 4096)]
BENCHMARKS = [
    Benchmark(f"fused {build.__name__}", build, SHAPES, small={"rows": 2})
    for build in (add_rms_norm, silu_mul, rope_and_store)
]

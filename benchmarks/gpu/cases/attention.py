"""Paged attention, beside SDPA on keys and values that are already contiguous."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.workload import Benchmark, Sweep, Workload, int32, randn
from server.core.config import PAGE_SIZE
from server.platforms.cuda.kernels import attention
from tests.support.triton_attention import decode_attention, prefill_attention


def _paged_cache(batch, length, kv_heads, head_dim):
    """Return a cache, a table of shuffled pages, and the lengths of the sequences."""
    pages = batch * length // PAGE_SIZE
    table = int32(torch.randperm(pages)).view(batch, -1)
    return randn(pages * PAGE_SIZE, 2 * kv_heads, head_dim), table, int32([length] * batch)


def _sdpa(q, cache, batch, is_causal):
    # cuDNN builds a plan for each length, so a server could not use it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    q = q.unflatten(0, (batch, -1)).transpose(1, 2)
    k, v = cache.unflatten(0, (batch, -1)).transpose(1, 2).chunk(2, 1)
    return partial(scaled_dot_product_attention, q, k, v, is_causal=is_causal, enable_gqa=True)


def decode(batch, length, heads=32, kv_heads=8, head_dim=128):
    q = randn(batch, heads, head_dim)
    cache, table, seq_lens = _paged_cache(batch, length, kv_heads, head_dim)
    ours = partial(decode_attention, q, cache, table, seq_lens, 0)
    return Workload({"ours": ours, "SDPA": _sdpa(q, cache, batch, False)}, cache.nbytes)


def prefill(batch, length, heads=32, kv_heads=8, head_dim=128):
    q = randn(batch * length, heads, head_dim)
    cache, table, seq_lens = _paged_cache(batch, length, kv_heads, head_dim)
    starts, capability = int32(range(0, len(q) + 1, length)), torch.cuda.get_device_capability()
    arguments = q, cache, table, seq_lens, 0, starts, length, capability
    calls = {"ours": partial(prefill_attention, *arguments)}
    calls["SDPA"] = _sdpa(q, cache, batch, True)
    return Workload(calls, 2 * q.nbytes + cache.nbytes, flops=2 * q.numel() * length)


def _shapes(sizes, **heads):
    return [{"batch": batch, "length": length} | heads for batch, length in sizes]


WIDE_HEADS = {"heads": 16, "kv_heads": 4, "head_dim": 256}  # Qwen3.5's
DECODES = _shapes([(1, 256), (1, 16384), (32, 1024), (256, 512)])
WIDE_DECODES = _shapes([(1, 4096), (32, 1024)], **WIDE_HEADS)
PREFILLS = _shapes([(1, 512), (8, 512), (1, 4096)])
WIDE_PREFILLS = _shapes([(1, 4096)], **WIDE_HEADS)
SMALL = {"batch": 2, "length": 32, "heads": 2, "kv_heads": 1, "head_dim": 16}
DECODE_GRIDS = [
    {"keys": [32, 64, 128], "warps": [2, 4], "stages": [3, 5, 7]},
    {"programs": [256, 1024]},
]
PREFILL_GRID = {"rows": [64, 128], "keys": [32, 64, 128], "warps": [4, 8], "stages": [3, 5]}
DECODE_SWEEPS = [
    Sweep(attention.DECODE_TILES, "narrow", DECODE_GRIDS, DECODES),
    Sweep(attention.DECODE_TILES, "wide", [{"keys": [32, 64], "warps": [4, 8]}], WIDE_DECODES),
]
PREFILL_SWEEPS = [
    Sweep(attention.LARGE_PREFILL_TILES, "narrow", [PREFILL_GRID], PREFILLS),
    Sweep(
        attention.LARGE_PREFILL_TILES,
        "wide",
        [{"rows": [64, 128], "keys": [32, 64], "warps": [4, 8]}],
        WIDE_PREFILLS,
    ),
]
BENCHMARKS = [
    Benchmark("decode attention", decode, DECODES + WIDE_DECODES, SMALL, DECODE_SWEEPS),
    Benchmark("prefill attention", prefill, PREFILLS + WIDE_PREFILLS, SMALL, PREFILL_SWEEPS),
]

"""Adapters on Qwen3-8B's fused q, k and v, beside two cuBLAS matmuls that apply one adapter."""

from functools import partial
from itertools import accumulate, pairwise

import torch

from benchmarks.gpu.workload import Benchmark, Workload, int32, randn
from server.core.kernels import LoraWeights
from server.platforms.cuda.kernels.lora import add_lora


def _torch_add_lora(x, y, weights):
    products = (x @ weights.a[0].flatten(0, 1).T).chunk(weights.a.shape[1], 1)
    for product, (start, stop) in zip(products, pairwise(weights.host_edges), strict=True):
        y[:, start:stop].addmm_(product, weights.b[0, :, start:stop])


def adapters(rows, count, rank=16, width=4096, heights=(4096, 1024, 1024)):
    edges, parts = (0, *accumulate(heights)), len(heights)
    a, b = randn(count, parts, rank, width) / width, randn(count, rank, edges[-1])
    weights = LoraWeights(a, b, int32([[rank] * parts] * count), int32(edges), edges)
    x, y, slots = randn(rows, width), randn(rows, edges[-1]), int32(torch.arange(rows) % count + 1)
    calls = {"ours": partial(add_lora, slots, x, y, weights)}
    calls["torch with one adapter"] = partial(_torch_add_lora, x, y, weights)
    return Workload(calls, a.nbytes + b.nbytes + x.nbytes + 2 * y.nbytes)


SHAPES = [{"rows": rows, "count": count} for rows, count in [(1, 1), (64, 1), (64, 8), (4096, 1)]]
SMALL = {"rows": 3, "count": 2, "width": 32, "heights": (32, 16)}
BENCHMARKS = [Benchmark("adapters", adapters, SHAPES, SMALL)]

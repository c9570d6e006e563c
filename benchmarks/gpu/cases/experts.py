"""A layer of Qwen3-30B-A3B's experts, beside cuBLAS on an even routing that is already grouped."""

from functools import partial

import torch

from benchmarks.gpu.random_weights import random_packed
from benchmarks.gpu.workload import Benchmark, Sweep, Workload, randn
from server.core.config import ExpertsConfig
from server.layers.quantization.packed import PackedStack
from server.platforms.cuda import packed
from server.platforms.cuda.kernels import experts
from server.platforms.cuda.triton_kernels import TritonKernels


def _batched_matmuls(x, gate_up, down):
    gate, up = torch.bmm(x, gate_up.mT).chunk(2, 2)
    return torch.bmm(torch.nn.functional.silu(gate) * up, down.mT)


def layer(kind, rows, count=128, top_k=8, hidden=2048, width=768):
    config = ExpertsConfig(count=count, top_k=top_k, width=width, normalizes=True)
    x, logits = randn(rows, hidden), randn(rows, count)
    capability, used = torch.cuda.get_device_capability(), len(logits.topk(top_k)[1].unique())
    others = {}
    if kind == "bfloat16":
        tensors = gate_up, down = randn(count * 2 * width, hidden), randn(count * hidden, width)
        ours = TritonKernels(capability).experts(config, [gate_up], [down])
        stacks = (stack.unflatten(0, (count, -1))[:used] for stack in tensors)
        grouped = randn(used, round(rows * top_k / used), hidden)
        others["torch, already grouped"] = partial(_batched_matmuls, grouped, *stacks)
    else:
        shapes = (width, hidden, 2 * count), (hidden, width, count)
        matrices = [random_packed(kind, *shape) for shape in shapes]
        stacks = (PackedStack(m[0], [t if t is None else [t] for t in m[1:]]) for m in matrices)
        ours = packed.TritonPackedKernels(capability).experts(config, *stacks)
        tensors = [role for matrix in matrices for role in matrix[1:] if role is not None]
    nbytes = sum(tensor.nbytes for tensor in tensors) * used // count + 2 * x.nbytes
    calls = {"ours": partial(ours, x, logits, None)} | others
    return Workload(calls, nbytes, 6 * rows * top_k * hidden * width)


def _shapes(kinds, rows):
    return [{"kind": kind, "rows": count} for kind in kinds for count in rows]


_DECODE = [
    {"outputs": [16, 32, 64], "inputs": [128, 256], "stages": [3, 4]},
    {"rows": [32], "outputs": [32, 64, 128], "inputs": [64, 128], "stages": [4]},
]
_PREFILL = [
    {"rows": [64], "outputs": [64, 128], "warps": [4], "stages": [3, 4]},
    {"rows": [128], "outputs": [64, 128], "warps": [4, 8], "stages": [3, 4]},
    {"rows": [128], "outputs": [256], "warps": [8], "stages": [3, 4]},
]
_PACKED_DECODE = [{"outputs": [64, 128], "warps": [4], "stages": [3, 4, 6], "rows": [16, 32]}]
_PACKED_PREFILL = [
    {"rows": [64], "outputs": [64, 128], "warps": [4], "stages": [2, 3]},
    {"rows": [128], "outputs": [128], "warps": [8], "stages": [2, 3]},
]
_PACKED, _FEW, _MANY = ["fp8 blocks", "awq"], [1, 16, 256], [512, 4096]
SWEEPS = [
    Sweep(experts.TILES, (name, phase), grids, _shapes(["bfloat16"], rows))
    for name in ("gate_up", "down")
    for phase, grids, rows in [("decode", _DECODE, _FEW), ("prefill", _PREFILL, _MANY)]
] + [
    Sweep(packed.EXPERT_TILES, ("regular", "decode"), _PACKED_DECODE, _shapes(_PACKED, _FEW)),
    Sweep(packed.EXPERT_TILES, ("regular", "prefill"), _PACKED_PREFILL, _shapes(_PACKED, _MANY)),
]
SHAPES = _shapes(["bfloat16", *_PACKED], [1, 16, 64, 256, 512, 2048, 8192])
SMALL = {"kind": "bfloat16", "rows": 3, "count": 4, "top_k": 2, "hidden": 128, "width": 128}
BENCHMARKS = [Benchmark("experts", layer, SHAPES, SMALL, SWEEPS)]

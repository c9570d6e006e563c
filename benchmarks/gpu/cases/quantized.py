"""4-bit and FP8 matmuls at Qwen3-8B's shapes, beside cuBLAS on the same shapes in bfloat16."""

from functools import partial

import torch

from benchmarks.gpu.random_weights import random_packed
from benchmarks.gpu.workload import Benchmark, Sweep, Workload, randn
from server.platforms.cuda import packed
from server.platforms.cuda.fp8 import Fp8Kernels
from server.platforms.cuda.kernels import FP8_CAPABILITY
from server.platforms.cuda.kernels.quantize import quantize_fp8

MATRICES = {
    "qkv": ((4096, 1024, 1024), 4096),
    "o": ((4096,), 4096),
    "gate_up": ((12288, 12288), 4096),
    "down": ((4096,), 12288),
    "small": ((128, 128), 512),
}


def matmul(kind, matrix, rows):
    (heights, width), capability = MATRICES[matrix], torch.cuda.get_device_capability()
    x, kernels = randn(rows, width), packed.TritonPackedKernels(capability)
    is_fp8 = kind.startswith("fp8")
    parts = [random_packed(kind, h, width) for h in ([sum(heights)] if is_fp8 else heights)]
    calls = {"ours": partial(kernels.weight(parts).matmul, x, None)}
    calls["torch in bfloat16"] = partial(torch.mm, x, randn(sum(heights), width).t())
    if is_fp8 and capability >= FP8_CAPABILITY:
        multiply = Fp8Kernels(capability, kernels, quantize_fp8).scaled_matmul
        calls["torch in FP8"] = partial(multiply, x, parts[0].values.t(), parts[0].scales.t())
    nbytes = sum(role.nbytes for part in parts for role in part[1:] if role is not None)
    return Workload(calls, nbytes + x.nbytes, 2 * rows * sum(heights) * width)


def _shapes(kinds, rows, matrices=("qkv", "o", "gate_up", "down")):
    return [{"kind": k, "matrix": m, "rows": n} for k in kinds for n in rows for m in matrices]


def _sweep(kind, rows, kinds, *grids):
    return Sweep(packed.TILES, (kind, rows), list(grids), _shapes(kinds, [rows], _SWEPT))


_SWEPT = ("qkv", "gate_up", "down")
_NARROW, _WIDE = {"outputs": [64], "warps": [4]}, {"outputs": [128], "warps": [4, 8]}
_DECODE = {"stages": [3, 5], "programs": [270, 400, 800]}
_BATCH = {"inputs": [64, 128], "stages": [3, 4], "programs": [140, 270]}
_TALL = {"rows": [128, 256], "inputs": [64, 128], "stages": [3], "programs": [140, 270]}
_HUGE = {"outputs": [256], "warps": [8]}
_IRREGULAR = {"outputs": [64, 128], "inputs": [32, 64], "stages": [1, 3]}
INT4_SWEEPS = [
    _sweep("4-bit", 16, ["awq", "gptq"], _NARROW | _DECODE, _WIDE | _DECODE, _HUGE | _DECODE),
    _sweep("4-bit", 64, ["awq", "gptq"], _NARROW | _BATCH, _WIDE | _BATCH),
    _sweep("4-bit", 256, ["awq", "gptq"], {"rows": [64]} | _BATCH, _TALL),
    _sweep("irregular", 16, ["gptq act-order"], _IRREGULAR),
]
FP8_SWEEPS = [
    _sweep("8-bit", 16, ["fp8 blocks"], _NARROW | _DECODE, _WIDE | _DECODE),
    _sweep("8-bit", 64, ["fp8 blocks"], _NARROW | _BATCH, _WIDE | _BATCH),
]
INT4_SHAPES = _shapes(["awq"], [1, 16, 64, 256, 512, 4096])
INT4_SHAPES += _shapes(["gptq", "w4a16", "gptq act-order"], [1, 16, 64, 256, 2048], _SWEPT[:2])
FP8_SHAPES = _shapes(["fp8 blocks", "fp8 rows"], [1, 16, 64, 256, 2048], _SWEPT)
BENCHMARKS = [
    Benchmark("4-bit matmul", matmul, INT4_SHAPES, *_shapes(["awq"], [2], ["small"]), INT4_SWEEPS),
    Benchmark(
        "FP8 matmul", matmul, FP8_SHAPES, *_shapes(["fp8 blocks"], [2], ["small"]), FP8_SWEEPS
    ),
]

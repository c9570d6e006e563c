"""Random quantized matrices, made on the GPU, for the cases that time them."""

import torch

from benchmarks.gpu.workload import int32, randn
from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedMatrix

_GROUP = 128


def _words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device="cuda")


def _scales(*shape, dtype=torch.float16):
    return ((torch.rand(shape, device="cuda") + 0.5) / 256).to(dtype)


def random_packed(kind, height, width, count=1):
    """Return a stack of `count` matrices. `kind` is a layout, and perhaps a variation of it."""
    (layout, _, variation), groups = kind.partition(" "), width // _GROUP
    if layout == "fp8":
        tall, wide = (_GROUP, _GROUP) if variation == "blocks" else (1, width)
        values = randn(count * height, width).to(torch.float8_e4m3fn)
        scales = _scales(count * height // tall, width // wide, dtype=torch.float32)
        return PackedMatrix(Packing(layout, height, width, tall, wide), values, scales)
    packing = Packing(layout, height, width, 1, _GROUP)
    if layout == "w4a16":
        rows = count * height
        return PackedMatrix(packing, _words(rows, width // 8), _scales(rows, groups))
    shape = (count * width, height // 8) if layout == "awq" else (count * width // 8, height)
    indices = int32(torch.randperm(width).repeat(count) // _GROUP) if variation else None
    scales, zeros = _scales(count * groups, height), _words(count * groups, height // 8)
    return PackedMatrix(packing, _words(*shape), scales, zeros, indices)

import torch

from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedStack
from server.platforms.torch_ops.packed import dequantize
from tests.simulator.stand_ins import stands_in
from tests.simulator.stand_ins.experts import multiply_by_experts


def _dequantize(a, values, scales, zeros, indices, global_scale, height, count=1):
    values = values.view(torch.float8_e4m3fn) if a.LAYOUT == "fp8" else values
    scales = scales.view(torch.float8_e4m3fn) if a.LAYOUT == "nvfp4" else scales
    packing = Packing(a.LAYOUT, height, a.width, a.block_height, a.group_size, a.skip, a.ZERO_BIAS)
    tensors = values, scales, zeros, indices, global_scale
    roles = [role if role is None else [role] for role in tensors]
    return torch.cat(list(map(dequantize, PackedStack(packing, roles).matrices(count))))


def _fused_matrices(a):
    names = "values", "scales", "zeros", "indices", "global", "height"
    parts = ([getattr(a, f"{name}_{index}") for name in names] for index in range(3))
    return [_dequantize(a, *part) for part in parts if part[-1]]


@stands_in("out_ptr", "partial_ptr")
def packed_matmul_kernel(a):
    x, weight, step = a.x_ptr.float(), torch.cat(_fused_matrices(a)), a.split_tiles * a.BLOCK_K
    outs = a.partial_ptr if len(a.partial_ptr) else [a.out_ptr]
    for out, left, right in zip(outs, x.split(step, 1), weight.split(step, 1), strict=True):
        out.copy_(left @ right.t())


@stands_in("out_ptr")
def sum_splits_kernel(a):
    a.out_ptr.copy_(a.partial_ptr.sum(0))


@stands_in("out_ptr")
def dequantize_kernel(a):
    tiles = [tile for matrix in _fused_matrices(a) for tile in matrix.split(a.BLOCK_N)]
    a.out_ptr.copy_(torch.cat(tiles[a.first_tile :])[: a.out_height].t())


@stands_in("out_ptr")
def packed_experts_kernel(a):
    roles = a.values_ptr, a.scales_ptr, a.zeros_ptr, a.indices_ptr, a.global_ptr
    weights = _dequantize(a, *roles, a.height, a.EXPERTS * a.out_ptr.shape[1] // a.height)
    products = multiply_by_experts(a, a.x_ptr, weights.chunk(a.EXPERTS), a.choices_per_row)
    for choices, product in products:
        a.out_ptr[choices] = product.to(a.out_ptr.dtype)

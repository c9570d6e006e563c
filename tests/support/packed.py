"""Random matrices in each packed layout, and the weights that they stand for."""

import torch

from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedMatrix, PackedStack
from tests.support.int4 import Scheme, pack, round_to_nearest

SCHEMES = {
    "awq": Scheme("awq"),
    "awq-128": Scheme("awq", 128),
    "gptq": Scheme("gptq", 64),
    "gptq-128": Scheme("gptq", 128),
    "gptq-v2-by-row": Scheme("gptq", -1, v2=True),
    "gptq-act-order": Scheme("gptq", act_order=True),
    "w4a16": Scheme("w4a16", 128, symmetric=True),
    "w4a16-zeros": Scheme("w4a16"),
    "w4a16-act-order": Scheme("w4a16", 64, symmetric=True, act_order=True),
}
BLOCKS = {
    "fp8-by-row": (1, 1 << 20),
    "fp8-blocks": (32, 128),
    "int8-by-row": (1, 1 << 20),
    "int8-blocks": (32, 128),
}
KINDS = [*SCHEMES, *BLOCKS, "nvfp4"]
E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def _random_nvfp4(height, width, place):
    codes = torch.randint(16, (height, width))
    scales = (torch.rand(height, -(-width // 16)) * 400).to(torch.float8_e4m3fn)
    global_scale = ((torch.rand(1, 1) + 0.5) / (700 * width**0.5)).bfloat16().float()
    values = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    spread = scales.double().repeat_interleave(16, 1)[:, :width] * global_scale
    packing = Packing("nvfp4", height, width, 1, 16)
    matrix = PackedMatrix(packing, place(values), place(scales), global_scale=place(global_scale))
    return matrix, E2M1[codes] * spread


def random_matrix(kind, height, width, place=lambda tensor: tensor):
    if kind == "nvfp4":
        return _random_nvfp4(height, width, place)
    weight = torch.randn(height, width) / width**0.5
    if kind in BLOCKS:
        tall, wide = map(min, BLOCKS[kind], (height, width))
        scales = (torch.rand(-(-height // tall), -(-width // wide)) + 0.5) / 64
        values = (weight * 64).to(torch.float8_e4m3fn)
        if (layout := kind.partition("-")[0]) == "int8":
            values = torch.randint(-128, 128, (height, width), dtype=torch.int8)
            scales /= width**0.5
        spread = scales.repeat_interleave(tall, 0).repeat_interleave(wide, 1)[:height, :width]
        packing = Packing(layout, height, width, tall, wide)
        return PackedMatrix(packing, place(values), place(scales)), values.double() * spread
    scheme = SCHEMES[kind]
    tensors = pack(rounded := round_to_nearest(weight, scheme), scheme)
    names = ["qweight", "scales", "qzeros", "g_idx"]
    if scheme.layout == "w4a16":
        names = [f"weight_{last}" for last in ("packed", "scale", "zero_point", "g_idx")]
    held = [place(tensors[n]) if n in tensors else None for n in names[: 3 + scheme.act_order]]
    size = scheme.group_size if scheme.group_size > 0 else width
    bias = int(scheme.layout == "gptq" and not scheme.v2)
    packing = Packing(scheme.layout, height, width, 1, size, 0, bias)
    return PackedMatrix(packing, *held), rounded.restored().double()


def random_stack(kind, count, height, width, place=lambda tensor: tensor):
    """Return a stack with one block per role, and its weights as [count, height, width]."""
    matrices, weights = zip(
        *(random_matrix(kind, height, width) for _ in range(count)), strict=True
    )
    packings, *roles = zip(*matrices, strict=True)
    blocks = [None if role[0] is None else [place(torch.cat(role))] for role in roles]
    return PackedStack(packings[0], blocks), torch.stack(weights)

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
FP8_BLOCKS = {"fp8-by-row": (1, 1 << 20), "fp8-blocks": (32, 128)}
KINDS = [*SCHEMES, *FP8_BLOCKS]


def random_matrix(kind, height, width, place=lambda tensor: tensor):
    weight = torch.randn(height, width) / width**0.5
    if kind in FP8_BLOCKS:
        tall, wide = map(min, FP8_BLOCKS[kind], (height, width))
        scales = (torch.rand(-(-height // tall), -(-width // wide)) + 0.5) / 64
        values = (weight * 64).to(torch.float8_e4m3fn)
        spread = scales.repeat_interleave(tall, 0).repeat_interleave(wide, 1)[:height, :width]
        packing = Packing("fp8", height, width, tall, wide)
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

import torch

from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedStack
from server.platforms.torch_ops.packed import dequantize
from tests.simulator.stand_ins import stands_in


@stands_in("out_ptr")
def _packed_matmul_kernel(a):
    sizes = (a.height, a.width, a.block_height, a.group_size, a.skip)
    values = a.values_ptr.view(torch.float8_e4m3fn) if a.LAYOUT == "fp8" else a.values_ptr
    roles = [t if t is None else [t] for t in (values, a.scales_ptr, a.zeros_ptr, a.indices_ptr)]
    stack = PackedStack(Packing(a.LAYOUT, *sizes, a.ZERO_BIAS), roles)
    weights = torch.cat([dequantize(matrix) for matrix in stack.matrices(a.EXPERTS * a.PARTS)])
    for expert, weight in enumerate(weights.chunk(a.EXPERTS)):
        rows = torch.arange(a.tokens)
        if a.members_ptr is not None:
            rows = a.members_ptr[expert, : a.sizes_ptr[expert]].long()
        a.out_ptr[rows] = (a.x_ptr[rows // a.PER_ROW].float() @ weight.t()).to(a.out_ptr.dtype)

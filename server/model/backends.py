"""The sets of operations that the decoder can run on, by `--attention-backend`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from server.model import ops
from server.model.attention import QKNorm, SdpaAttention, SparseAttention
from server.model.inputs import Inputs

Attention = Callable[[Tensor, Tensor, QKNorm | None], Tensor]


class Backend(NamedTuple):
    attention: Callable[[Inputs, Tensor, Tensor, int, int], Attention]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = ops.rms_norm
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] = ops.add_rms_norm
    silu_mul: Callable[[Tensor], Tensor] = ops.silu_mul


def load_backend(name: str) -> Backend:
    if name != "triton":
        return Backend({"torch_native": SdpaAttention, "sparse": SparseAttention}[name])
    from server.model.kernels import fused
    from server.model.triton_attention import TritonAttention

    return Backend(TritonAttention, fused.rms_norm, fused.add_rms_norm, fused.silu_mul)

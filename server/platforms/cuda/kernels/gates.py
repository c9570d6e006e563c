"""The output gates of a hybrid model's attention. `TritonHybrid` calls these."""

import triton.language as tl
from torch import Tensor

from server.platforms.cuda.kernels import cdiv
from server.platforms.cuda.launch import kernel

_BLOCK = 1024


def split_gates(projected: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
    """Return plain QKV, and the gates that follow each query head."""
    tokens, size = projected.shape[0], heads * head_dim
    width = projected.shape[1] - size
    qkv, gates = projected.new_empty((tokens, width)), projected.new_empty((tokens, size))
    _split_gates_kernel[tokens, cdiv(width, _BLOCK)](
        projected.contiguous(), qkv, gates, HEAD_DIM=head_dim, SIZE=size, WIDTH=width,
        BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
    return qkv, gates


def sigmoid_mul(gates: Tensor, x: Tensor) -> Tensor:
    """Multiply `x` by sigmoid(gates), in place. An infinite gate gives NaN."""
    assert gates.is_contiguous() and x.is_contiguous()
    tokens, size = x.shape
    _sigmoid_mul_kernel[tokens, cdiv(size, _BLOCK)](gates, x, SIZE=size, BLOCK=_BLOCK, num_warps=4)
    return x


@kernel
def _split_gates_kernel(
    projected_ptr, qkv_ptr, gates_ptr,
    HEAD_DIM: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    earlier_gates = tl.minimum(columns // HEAD_DIM, SIZE // HEAD_DIM) * HEAD_DIM
    sources = projected_ptr + token * (WIDTH + SIZE) + earlier_gates + columns
    qkv = tl.load(sources, mask=columns < WIDTH)
    gates = tl.load(sources + HEAD_DIM, mask=columns < SIZE)
    tl.store(qkv_ptr + token * WIDTH + columns, qkv, mask=columns < WIDTH)
    tl.store(gates_ptr + token * SIZE + columns, gates, mask=columns < SIZE)


@kernel
def _sigmoid_mul_kernel(gates_ptr, x_ptr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    gates = tl.load(gates_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(x_ptr + offsets, x * tl.sigmoid(gates + gates * 0.0), mask=mask)

"""The operations between a layer's matmuls. Each is one fused kernel that computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.launch import kernel

_ACTIVATION_BLOCK = 1024
_HEADS_PER_PROGRAM = 8


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> Tensor:
    """Add x to `residual` in place, and return the RMS norm of the sum."""
    assert residual.is_contiguous()
    (tokens, size), out = x.shape, torch.empty_like(residual)
    block = next_power_of_2(size)
    _rms_norm_kernel[(tokens,)](
        x.contiguous(), residual, weight, out, float(eps), SIZE=size, BLOCK=block, OFFSET=offset,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up as [T, I], given [T, 2 I] with the gates first."""
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, size))
    _silu_mul_kernel[tokens, cdiv(size, _ACTIVATION_BLOCK)](
        gate_up.contiguous(), out, SIZE=size, BLOCK=_ACTIVATION_BLOCK,
        num_warps=4,
    )  # fmt: skip
    return out


def rope_and_store(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    num_heads: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    offset: float = 0.0,
) -> None:
    """Normalize and rotate queries and keys. Queries stay in `qkv`; keys and values are cached.

    `cos` and `sin` are float32 [T, P], for rotate-half RoPE on the first 2 P dimensions of a head.
    The norm weights are [D], and `offset` is added to them.
    """
    assert qkv.is_contiguous()
    (tokens, pairs), (_, cached_heads, head_dim) = cos.shape, cache.shape
    _rope_and_store_kernel[tokens, cdiv(num_heads + cached_heads, _HEADS_PER_PROGRAM)](
        qkv, cos, sin, cache, slot_mapping, q_norm, k_norm, cos.stride(0), sin.stride(0),
        float(eps), HEADS=num_heads, KV_HEADS=cached_heads // 2, HALF=head_dim // 2,
        PAIRS=pairs, OFFSET=offset,
        BLOCK_H=_HEADS_PER_PROGRAM, BLOCK_HALF=next_power_of_2(head_dim // 2),
        num_warps=2,
    )  # fmt: skip


@kernel
def _rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, eps,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    mask = columns < SIZE
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    x += tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    # Normalize the rounded sum, to match an unfused add and norm.
    rounded = x.to(residual_ptr.dtype.element_ty)
    tl.store(residual_ptr + offsets, rounded, mask=mask)
    x = rounded.to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=mask, other=0.0).to(tl.float32) + OFFSET
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps) * weight, mask=mask)


@kernel
def _silu_mul_kernel(gate_up_ptr, out_ptr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < SIZE
    gate_ptrs = gate_up_ptr + token * (2 * SIZE) + columns
    gate = tl.load(gate_ptrs, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + SIZE, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * SIZE + columns, gate * tl.sigmoid(gate) * up, mask=mask)


@triton.jit
def _rotary_halves(dims, HALF: tl.constexpr, PAIRS: tl.constexpr):
    """Split a head's dimensions into two halves, so that low[i] rotates with high[i]."""
    low, high = dims, dims + HALF
    if PAIRS < HALF:
        low = tl.where(dims < PAIRS, dims, dims + PAIRS)
        high = tl.where(dims < PAIRS, dims + PAIRS, high)
    return low, high


@triton.jit
def _norm_heads(
    low, high, weight_ptr, selected, eps,
    HALF: tl.constexpr, PAIRS: tl.constexpr, OFFSET: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """Apply the RMS norm to the selected heads, which are passed and returned in two halves."""
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
    lows, highs = _rotary_halves(dims, HALF, PAIRS)
    low_weight = tl.load(weight_ptr + lows, mask=dims < HALF, other=0.0).to(tl.float32) + OFFSET
    high_weight = tl.load(weight_ptr + highs, mask=dims < HALF, other=0.0).to(tl.float32) + OFFSET
    return (
        tl.where(selected, low * scale * low_weight, low),
        tl.where(selected, high * scale * high_weight, high),
    )


@kernel(do_not_specialize=["slot_mapping_ptr"])
def _rope_and_store_kernel(
    qkv_ptr, cos_ptr, sin_ptr, cache_ptr, slot_mapping_ptr, q_norm_ptr, k_norm_ptr,
    cos_stride, sin_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    OFFSET: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    mask = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    sources = qkv_ptr + (token * (HEADS + 2 * KV_HEADS) + heads) * (2 * HALF)
    lows, highs = _rotary_halves(dims, HALF, PAIRS)
    low = tl.load(sources + lows, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(sources + highs, mask=mask, other=0.0).to(tl.float32)

    if q_norm_ptr is not None:
        low, high = _norm_heads(
            low, high, q_norm_ptr, is_query, eps, HALF, PAIRS, OFFSET, BLOCK_HALF
        )
    if k_norm_ptr is not None:
        is_key = ~(is_query | is_value)
        low, high = _norm_heads(low, high, k_norm_ptr, is_key, eps, HALF, PAIRS, OFFSET, BLOCK_HALF)
    cos = tl.load(cos_ptr + token * cos_stride + dims, mask=dims < PAIRS, other=1.0)
    sin = tl.load(sin_ptr + token * sin_stride + dims, mask=dims < PAIRS, other=0.0)
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)

    tl.store(sources + lows, new_low, mask=mask & is_query)
    tl.store(sources + highs, new_high, mask=mask & is_query)
    slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
    targets = cache_ptr + (slot * (2 * KV_HEADS) + heads - HEADS) * (2 * HALF)
    tl.store(targets + lows, new_low, mask=mask & ~is_query)
    tl.store(targets + highs, new_high, mask=mask & ~is_query)

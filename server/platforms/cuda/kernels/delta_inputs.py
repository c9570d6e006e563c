"""The delta net's inputs, and how its decode and prefill kernels read them.

The convolution's *heads* are all the query heads, then the key heads, then the value heads. Its
output, `mixed`, has their channels in that order.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights
from server.layers.delta_net import projection_layout, state_sizes
from server.platforms.cuda.kernels import next_power_of_2


class DeltaInputs(NamedTuple):
    weights: DeltaWeights[Tensor]
    qkvz: Tensor
    ba: Tensor
    states: Tensor
    reads: Tensor
    writes: Tensor
    decodes: int


class Constants(NamedTuple):
    """The kernels' constant arguments, grouped by the part of the layer that needs them."""

    sizes: dict[str, int]
    conv: dict[str, int]
    gates: dict[str, int]
    rule: dict[str, float]
    norm: dict[str, int]


@cache
def constants(config: DeltaNetConfig) -> Constants:
    layout = projection_layout(config)
    sizes = {
        "KEY_HEADS": config.key_heads,
        "VALUE_HEADS": config.value_heads,
        "KEY_DIM": config.key_dim,
        "VALUE_DIM": config.value_dim,
    }
    conv = {
        "TAPS": config.taps,
        "QK_STEP": layout.qk_step,
        "K": layout.k,
        "V": layout.v,
        "VZ_STEP": layout.vz_step,
        "BLOCK_TAPS": next_power_of_2(config.taps),
        "BLOCK": next_power_of_2(max(config.key_dim, config.value_dim)),
    }
    gates = {"A": layout.a, "BA_STEP": layout.ba_step}
    rule = {"STATE_SIZE": sum(state_sizes(config)), "SCALE": config.key_dim**-0.5}
    return Constants(sizes, conv, gates, rule, {"Z": layout.z, "VZ_STEP": layout.vz_step})


@triton.jit
def locate_head(
    head, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, QK_STEP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    VZ_STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return a convolution head's columns in `qkvz`, its channels, and which of them exist."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    value, dims = head - 2 * KEY_HEADS, tl.arange(0, BLOCK)[None, :]
    size = tl.where(value < 0, KEY_DIM, VALUE_DIM)
    key_column = head // KEY_HEADS * K + head % KEY_HEADS * QK_STEP
    value_column = V + value // GROUP * VZ_STEP + value % GROUP * VALUE_DIM
    columns = tl.where(value < 0, key_column, value_column) + dims
    return columns, 2 * KEY_HEADS * KEY_DIM + value * size + dims, dims < size


@triton.jit
def activate(x, head, KEY_HEADS: tl.constexpr):
    """Apply SiLU to the convolution's rows, and then L2-normalize those of a query or a key."""
    x *= tl.sigmoid(x)
    if head < 2 * KEY_HEADS:
        x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    return x


@triton.jit
def _load_gate(pointer):
    """Load a gate's input, and turn infinity into NaN so that it cannot look fully open."""
    x = tl.load(pointer).to(tl.float32)
    return x + x * 0.0


@triton.jit
def load_gates(
    ba_ptr, a_log_ptr, dt_bias_ptr, rows, head,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, A: tl.constexpr, BA_STEP: tl.constexpr,
):  # fmt: skip
    """Return the logarithm of a value head's decay at these tokens, and its beta."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    b_ptr = ba_ptr + rows * (2 * VALUE_HEADS) + head // GROUP * BA_STEP + head % GROUP
    dt = _load_gate(b_ptr + A) + _load_gate(dt_bias_ptr + head)
    # Far below zero, adding 1 would round away most of the softplus, so use exp alone.
    softplus = tl.where(dt < -8.0, tl.exp(dt), tl.log(1.0 + tl.exp(dt)))
    log_decay = -tl.exp(_load_gate(a_log_ptr + head)) * tl.where(dt > 20.0, dt, softplus)
    return log_decay, tl.sigmoid(_load_gate(b_ptr))

"""The delta net's recurrent form, for sequences of one token. `delta_net.py` calls it.

Draft tokens continue from each other. The first one's program runs over them all in order, and
keeps its part of the state in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.kernels.delta_inputs import (
    DeltaInputs,
    activate,
    constants,
    load_gates,
    locate_head,
)
from server.platforms.cuda.launch import kernel


class Tile(NamedTuple):
    columns: int  # of one head's state: few, so that a single sequence still fills the GPU
    warps: int


TILES = {"recurrent": Tile(16, 1)}


def run_decodes(inputs: DeltaInputs, out: Tensor) -> None:
    """Write the first rows of `out`, and the states."""
    weights, qkvz, ba, states, reads, writes, decodes = inputs
    config, fixed, tile = weights.config, constants(weights.config), TILES["recurrent"]
    mixed = qkvz.new_empty((decodes, config.channels), dtype=torch.float32)
    _decode_conv_kernel[decodes, 2 * config.key_heads + config.value_heads](
        qkvz, weights.conv, states, reads, writes, mixed, decodes, **fixed.sizes, **fixed.conv,
        num_warps=1,
    )  # fmt: skip
    _recurrent_rule_kernel[cdiv(config.value_dim, tile.columns), config.value_heads, decodes](
        mixed, ba, weights.a_log, weights.dt_bias, states, reads, writes, out, decodes,
        **fixed.sizes, **fixed.gates, **fixed.rule, BLOCK_K=next_power_of_2(config.key_dim),
        BLOCK_V=tile.columns, num_warps=tile.warps,
    )  # fmt: skip


@triton.jit
def _chain_end(reads_ptr, first, decodes):
    """Return the index after the last token that continues from `first`."""
    stop = first + 1
    while tl.load(reads_ptr + stop, mask=stop < decodes, other=0) < 0:
        stop += 1
    return stop


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "decodes"])
def _decode_conv_kernel(
    qkvz_ptr, weight_ptr, states_ptr, reads_ptr, writes_ptr, mixed_ptr, decodes,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, QK_STEP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    MATRICES: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    STATE_SIZE: tl.constexpr = MATRICES + (TAPS - 1) * CHANNELS
    first, head = tl.program_id(0), tl.program_id(1)
    read_slot = tl.load(reads_ptr + first).to(tl.int64)
    if read_slot < 0:
        return
    columns, channels, is_channel = locate_head(
        head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, QK_STEP, K, V, VZ_STEP, BLOCK
    )
    # The window is a ring. Its rows stay in place, and `taps` says which tap each one is under.
    taps, history = tl.arange(0, BLOCK_TAPS)[:, None], states_ptr + MATRICES + channels
    mask = is_channel & (taps < TAPS)
    old = history + read_slot * STATE_SIZE + taps * CHANNELS
    window = tl.load(old, mask=mask & (taps < TAPS - 1), other=0.0)
    tl.debug_barrier()  # the slot may be written next
    for token in range(first, _chain_end(reads_ptr, first, decodes)):
        row = tl.cast(token, tl.int64)
        inputs = qkvz_ptr + row * (CHANNELS + VALUE_HEADS * VALUE_DIM) + columns
        x = tl.load(inputs, mask=is_channel, other=0.0).to(tl.float32)
        weights = tl.load(weight_ptr + channels * TAPS + taps, mask=mask, other=0.0)
        write_slot = tl.load(writes_ptr + row).to(tl.int64)
        window = tl.where(mask & (taps == TAPS - 1), x, window)
        total = tl.sum(window * weights.to(tl.float32), 0)[None, :]
        mixed = activate(total, head, KEY_HEADS)
        tl.store(mixed_ptr + row * CHANNELS + channels, mixed, mask=is_channel)
        new = history + write_slot * STATE_SIZE + (taps - 1) * CHANNELS
        tl.store(new, window, mask=mask & (taps > 0) & (write_slot > 0))
        taps = (taps + TAPS - 1) % TAPS


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "decodes"])
def _recurrent_rule_kernel(
    mixed_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, states_ptr, reads_ptr, writes_ptr, out_ptr, decodes,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, A: tl.constexpr, BA_STEP: tl.constexpr, STATE_SIZE: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, first = tl.program_id(1), tl.program_id(2)
    read_slot = tl.load(reads_ptr + first).to(tl.int64)
    if read_slot < 0:
        return
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    # S is stored transposed, so that a program's columns are contiguous.
    tile = states_ptr + (head * VALUE_DIM + values[:, None]) * KEY_DIM + keys[None, :]
    mask = is_value[:, None] & is_key[None, :]
    state = tl.load(tile + read_slot * STATE_SIZE, mask=mask, other=0.0)
    for token in range(first, _chain_end(reads_ptr, first, decodes)):
        row = tl.cast(token, tl.int64)
        mixed = mixed_ptr + row * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
        q = tl.load(mixed + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        k = tl.load(mixed + KEYS + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        v = tl.load(mixed + 2 * KEYS + head * VALUE_DIM + values, mask=is_value, other=0.0)
        write_slot = tl.load(writes_ptr + row).to(tl.int64)
        log_decay, beta = load_gates(
            ba_ptr, a_log_ptr, dt_bias_ptr, row, head, KEY_HEADS, VALUE_HEADS, A, BA_STEP
        )
        state *= tl.exp(log_decay)
        delta = (v - tl.sum(state * k[None, :], 1)) * beta
        state += delta[:, None] * k[None, :]
        out = tl.sum(state * q[None, :], 1) * SCALE
        tl.store(out_ptr + (row * VALUE_HEADS + head) * VALUE_DIM + values, out, mask=is_value)
        if write_slot > 0:
            tl.store(tile + write_slot * STATE_SIZE, state, mask=mask)

"""The gated delta net, for decode and prefill. `server/layers/delta_net.py` gives the formula.

The convolution and the norm handle all tokens in parallel. The recurrence runs over a sequence's
tokens in order, and each program keeps a few columns of one head's state in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.forward_batch import ForwardBatch
from server.core.kernels import DeltaWeights
from server.layers.delta_net import projection_layout, state_sizes
from server.platforms.cuda.kernels import cdiv, next_power_of_2
from server.platforms.cuda.launch import kernel
from server.platforms.torch_ops.hybrid import TorchHybrid

_COLUMNS = 16  # state columns per program: few, so that a single prompt still fills the GPU


class TritonHybrid(TorchHybrid):
    """Runs the delta net in Triton, and leaves attention's gates to torch."""

    def delta_rule(
        self,
        weights: DeltaWeights[Tensor],
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch[Tensor],
    ) -> Tensor:
        assert batch.state_indices is not None
        return delta_rule(weights, qkvz, ba, states, *batch.state_indices, batch.chunk_starts)


def delta_rule(
    weights: DeltaWeights[Tensor],
    qkvz: Tensor,
    ba: Tensor,
    states: Tensor,
    reads: Tensor,
    writes: Tensor,
    chunk_starts: Tensor | None,
) -> Tensor:
    """Run the delta net. The index tensors are as in `ForwardBatch`."""
    assert qkvz.is_contiguous() and ba.is_contiguous() and states.is_contiguous()
    tokens, sequences, config = len(qkvz), len(reads), weights.config
    layout = projection_layout(config)
    # Without chunks, `starts` is not read. Passing any tensor avoids compiling a second variant.
    starts, chunks = (reads, 0) if chunk_starts is None else (chunk_starts, len(chunk_starts) - 1)
    matrices, _ = state_sizes(config)
    sizes = {
        "KEY_HEADS": config.key_heads,
        "VALUE_HEADS": config.value_heads,
        "KEY_DIM": config.key_dim,
        "VALUE_DIM": config.value_dim,
    }
    # Copy the history, because one token's program may overwrite it before another's reads it.
    history = states[:, matrices:].index_select(0, reads.clamp(min=0))
    mixed = qkvz.new_empty((tokens, config.channels), dtype=torch.float32)
    _delta_conv_kernel[tokens, 2 * config.key_heads + config.value_heads](
        qkvz, weights.conv, history, states, reads, writes, starts, mixed, sequences - chunks,
        chunks, **sizes, TAPS=config.taps, QK_STEP=layout.qk_step, K=layout.k, V=layout.v,
        VZ_STEP=layout.vz_step, BLOCK=next_power_of_2(max(config.key_dim, config.value_dim)),
        num_warps=1,
    )  # fmt: skip
    raw = mixed.new_empty((tokens, config.value_heads * config.value_dim))
    _delta_rule_kernel[cdiv(config.value_dim, _COLUMNS), config.value_heads, sequences](
        mixed, ba, weights.a_log, weights.dt_bias, states, reads, writes, starts, raw,
        sequences - chunks, **sizes, STATE_SIZE=states.shape[1], A=layout.a,
        BA_STEP=layout.ba_step, SCALE=config.key_dim**-0.5, BLOCK_V=_COLUMNS,
        BLOCK_K=next_power_of_2(config.key_dim), num_warps=1,
    )  # fmt: skip
    out = qkvz.new_empty(raw.shape)
    _gated_norm_kernel[tokens, config.value_heads](
        raw, qkvz, weights.norm, out, float(weights.eps), **sizes, Z=layout.z,
        VZ_STEP=layout.vz_step, BLOCK=next_power_of_2(config.value_dim),
        num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _find_sequence(token, reads_ptr, starts_ptr, decodes, chunks):
    """Return the sequence whose initial state a token starts from, and its first token."""
    sequence, first = token, token
    if token < decodes:
        while tl.load(reads_ptr + sequence) < 0:
            sequence -= 1
        first = sequence
    else:
        low, high = chunks * 0, chunks
        while high - low > 1:
            middle = (low + high) // 2
            is_later = decodes + tl.load(starts_ptr + middle) > token
            low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
        sequence, first = decodes + low, decodes + tl.load(starts_ptr + low)
    return sequence, first


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "decodes", "chunks"])
def _delta_conv_kernel(
    qkvz_ptr, weight_ptr, history_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr, mixed_ptr,
    decodes, chunks,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, QK_STEP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Apply the causal convolution and SiLU, and then L2-normalize each q and k."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    MATRICES: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    sequence, first = _find_sequence(tl.program_id(0), reads_ptr, starts_ptr, decodes, chunks)
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    value = head - 2 * KEY_HEADS
    mask = dims < tl.where(value < 0, KEY_DIM, VALUE_DIM)
    channels = dims + 2 * KEY_HEADS * KEY_DIM + value * tl.where(value < 0, KEY_DIM, VALUE_DIM)
    key_column = head // KEY_HEADS * K + head % KEY_HEADS * QK_STEP
    value_column = V + value // GROUP * VZ_STEP + value % GROUP * VALUE_DIM
    inputs = qkvz_ptr + tl.where(value < 0, key_column, value_column) + dims
    write_slot = tl.load(writes_ptr + token).to(tl.int64)
    saved = states_ptr + write_slot * (MATRICES + (TAPS - 1) * CHANNELS) + MATRICES + channels

    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        source = token + tap - (TAPS - 1)
        row = source * (CHANNELS + VALUE_HEADS * VALUE_DIM)
        x = tl.load(inputs + row, mask=mask & (source >= first), other=0.0).to(tl.float32)
        history_offsets = (sequence * (TAPS - 1) + token - first + tap) * CHANNELS + channels
        x += tl.load(history_ptr + history_offsets, mask=mask & (source < first), other=0.0)
        weight = tl.load(weight_ptr + channels * TAPS + tap, mask=mask, other=0.0)
        total += x * weight.to(tl.float32)
        if tap > 0:
            tl.store(saved + (tap - 1) * CHANNELS, x, mask=mask & (write_slot > 0))
    total *= tl.sigmoid(total)
    total *= tl.where(value < 0, tl.rsqrt(tl.sum(total * total, 0) + 1e-6), 1.0)
    tl.store(mixed_ptr + token * CHANNELS + channels, total, mask=mask)


@triton.jit
def _load_gate(pointer):
    """Load a gate's input, and turn infinity into NaN so that it cannot look fully open."""
    x = tl.load(pointer).to(tl.float32)
    return x + x * 0.0


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "decodes"])
def _delta_rule_kernel(
    mixed_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr,
    out_ptr, decodes,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, STATE_SIZE: tl.constexpr, A: tl.constexpr, BA_STEP: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    read_slot = tl.load(reads_ptr + sequence).to(tl.int64)
    if read_slot < 0:  # the previous sequence's program handles this token too
        return
    token, stop = sequence, sequence + 1
    if sequence < decodes:
        while tl.load(reads_ptr + stop, mask=stop < decodes, other=0) < 0:
            stop += 1
    else:
        token = decodes + tl.load(starts_ptr + sequence - decodes)
        stop = decodes + tl.load(starts_ptr + sequence - decodes + 1)
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    # S is stored transposed, so that a program's columns are contiguous.
    tile = states_ptr + (head * VALUE_DIM + values[:, None]) * KEY_DIM + keys[None, :]
    mask = is_value[:, None] & is_key[None, :]
    state = tl.load(tile + read_slot * STATE_SIZE, mask=mask, other=0.0)
    rate, dt_bias = tl.exp(_load_gate(a_log_ptr + head)), _load_gate(dt_bias_ptr + head)

    while token < stop:
        row = token.to(tl.int64)
        mixed = mixed_ptr + row * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
        q = tl.load(mixed + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        k = tl.load(mixed + KEYS + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        v = tl.load(mixed + 2 * KEYS + head * VALUE_DIM + values, mask=is_value, other=0.0)
        b_ptr = ba_ptr + row * (2 * VALUE_HEADS) + head // GROUP * BA_STEP + head % GROUP
        dt = _load_gate(b_ptr + A) + dt_bias
        # Far below zero, adding 1 would round away most of the softplus, so use exp alone.
        softplus = tl.where(dt < -8.0, tl.exp(dt), tl.log(1.0 + tl.exp(dt)))
        state *= tl.exp(-rate * tl.where(dt > 20.0, dt, softplus))
        delta = (v - tl.sum(state * k[None, :], 1)) * tl.sigmoid(_load_gate(b_ptr))
        state += delta[:, None] * k[None, :]
        out = tl.sum(state * q[None, :], 1) * SCALE
        tl.store(out_ptr + (row * VALUE_HEADS + head) * VALUE_DIM + values, out, mask=is_value)
        write_slot = tl.load(writes_ptr + row).to(tl.int64)
        if write_slot > 0:
            tl.store(tile + write_slot * STATE_SIZE, state, mask=mask)
        token += 1


@kernel
def _gated_norm_kernel(
    x_ptr, qkvz_ptr, weight_ptr, out_ptr, eps,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, Z: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    offsets, mask = (token * VALUE_HEADS + head) * VALUE_DIM + dims, dims < VALUE_DIM
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / VALUE_DIM + eps)
    row = qkvz_ptr + token * (2 * (KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM))
    column = Z + head // GROUP * VZ_STEP + head % GROUP * VALUE_DIM
    z = tl.load(row + column + dims, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + dims, mask=mask, other=0.0)
    tl.store(out_ptr + offsets, x * weight * z * tl.sigmoid(z), mask=mask)

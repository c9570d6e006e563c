"""The gated delta net, for decode and prefill alike. `server/layers/delta_net.py` has the rule.

The convolution and the norm take every token at once. The recurrence takes a sequence's tokens in
turn, with a few columns of a head's state in each program's registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.config import DeltaNetConfig
from server.layers.delta_net import DeltaWeights, columns, state_sizes

_COLUMNS = 16  # of a head's state, in one program: few, so that a lone prompt still fills the GPU


def delta_rule(
    config: DeltaNetConfig,
    weights: DeltaWeights,
    qkvz: Tensor,
    ba: Tensor,
    states: Tensor,
    reads: Tensor,
    writes: Tensor,
    chunk_starts: Tensor | None,
) -> Tensor:
    """Sequences of one token come first, and `chunk_starts` counts from the end of those."""
    assert qkvz.is_contiguous() and ba.is_contiguous() and states.is_contiguous()
    tokens, sequences, at = len(qkvz), len(reads), columns(config)
    # With no chunks nothing reads the starts, and any tensor saves compiling a second kernel.
    starts, chunks = (reads, 0) if chunk_starts is None else (chunk_starts, len(chunk_starts) - 1)
    matrices, _ = state_sizes(config)
    sizes = {
        "KEY_HEADS": config.key_heads,
        "VALUE_HEADS": config.value_heads,
        "KEY_DIM": config.key_dim,
        "VALUE_DIM": config.value_dim,
    }
    # A copy, since one token's program may overwrite what another's has yet to read.
    history = states[:, matrices:].index_select(0, reads.clamp(min=0))
    mixed = qkvz.new_empty((tokens, config.channels), dtype=torch.float32)
    _delta_conv_kernel[tokens, 2 * config.key_heads + config.value_heads](
        qkvz, weights.conv, history, states, reads, writes, starts, mixed, sequences - chunks,
        chunks, **sizes, TAPS=config.taps, QK_STEP=at.qk_step, K=at.k, V=at.v, VZ_STEP=at.vz_step,
        BLOCK=triton.next_power_of_2(max(config.key_dim, config.value_dim)),
        num_warps=1, enable_fp_fusion=True,
    )  # fmt: skip
    raw = mixed.new_empty((tokens, config.value_heads * config.value_dim))
    _delta_rule_kernel[triton.cdiv(config.value_dim, _COLUMNS), config.value_heads, sequences](
        mixed, ba, weights.a_log, weights.dt_bias, states, reads, writes, starts, raw,
        sequences - chunks, **sizes, SLOT=states.shape[1], A=at.a, BA_STEP=at.ba_step,
        SCALE=config.key_dim**-0.5, BLOCK_K=triton.next_power_of_2(config.key_dim),
        BLOCK_V=_COLUMNS, num_warps=1, enable_fp_fusion=True,
    )  # fmt: skip
    out = qkvz.new_empty(raw.shape)
    _gated_norm_kernel[tokens, config.value_heads](
        raw, qkvz, weights.norm, out, float(weights.eps), **sizes, Z=at.z, VZ_STEP=at.vz_step,
        BLOCK=triton.next_power_of_2(config.value_dim), num_warps=1, enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit
def _find_sequence(token, reads_ptr, starts_ptr, decodes, chunks):
    """The sequence that reads the state before a token, and that sequence's first token."""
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


@triton.jit(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "decodes", "chunks"])
def _delta_conv_kernel(
    qkvz_ptr, weight_ptr, history_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr, mixed_ptr,
    decodes, chunks,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, QK_STEP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The convolution and SiLU, after which each q and k is scaled to a length of 1."""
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
    slot = tl.load(writes_ptr + token).to(tl.int64)
    kept = states_ptr + slot * (MATRICES + (TAPS - 1) * CHANNELS) + MATRICES + channels

    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        source = token + tap - (TAPS - 1)
        row = source * (CHANNELS + VALUE_HEADS * VALUE_DIM)
        x = tl.load(inputs + row, mask=mask & (source >= first), other=0.0).to(tl.float32)
        earlier = (sequence * (TAPS - 1) + token - first + tap) * CHANNELS + channels
        x += tl.load(history_ptr + earlier, mask=mask & (source < first), other=0.0)
        weight = tl.load(weight_ptr + channels * TAPS + tap, mask=mask, other=0.0)
        total += x * weight.to(tl.float32)
        if tap > 0:
            tl.store(kept + (tap - 1) * CHANNELS, x, mask=mask & (slot > 0))
    total *= tl.sigmoid(total)
    total *= tl.where(value < 0, tl.rsqrt(tl.sum(total * total, 0) + 1e-6), 1.0)
    tl.store(mixed_ptr + token * CHANNELS + channels, total, mask=mask)


@triton.jit
def _load_gate(pointer):
    """An infinite gate must give NaN, and not pass for one that is wide open."""
    x = tl.load(pointer).to(tl.float32)
    return x + x * 0.0


@triton.jit(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "decodes"])
def _delta_rule_kernel(
    mixed_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr,
    out_ptr, decodes,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, SLOT: tl.constexpr, A: tl.constexpr, BA_STEP: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    read = tl.load(reads_ptr + sequence).to(tl.int64)
    if read < 0:  # the program of the sequence before takes this token too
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
    # S is stored transposed, so that a program's share is one run of memory.
    tile = states_ptr + (head * VALUE_DIM + values[:, None]) * KEY_DIM + keys[None, :]
    mask = is_value[:, None] & is_key[None, :]
    state = tl.load(tile + read * SLOT, mask=mask, other=0.0)
    rate, dt_bias = tl.exp(_load_gate(a_log_ptr + head)), _load_gate(dt_bias_ptr + head)

    while token < stop:
        row = token.to(tl.int64)
        mixed = mixed_ptr + row * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
        q = tl.load(mixed + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        k = tl.load(mixed + KEYS + head // GROUP * KEY_DIM + keys, mask=is_key, other=0.0)
        v = tl.load(mixed + 2 * KEYS + head * VALUE_DIM + values, mask=is_value, other=0.0)
        b_ptr = ba_ptr + row * (2 * VALUE_HEADS) + head // GROUP * BA_STEP + head % GROUP
        time = _load_gate(b_ptr + A) + dt_bias
        # Softplus. Far below zero, adding 1 would round away most of a slow head's decay.
        softplus = tl.where(time < -8.0, tl.exp(time), tl.log(1.0 + tl.exp(time)))
        state *= tl.exp(-rate * tl.where(time > 20.0, time, softplus))
        delta = (v - tl.sum(state * k[None, :], 1)) * tl.sigmoid(_load_gate(b_ptr))
        state += delta[:, None] * k[None, :]
        out = tl.sum(state * q[None, :], 1) * SCALE
        tl.store(out_ptr + (row * VALUE_HEADS + head) * VALUE_DIM + values, out, mask=is_value)
        slot = tl.load(writes_ptr + row).to(tl.int64)
        if slot > 0:
            tl.store(tile + slot * SLOT, state, mask=mask)
        token += 1


@triton.jit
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

"""The delta net's chunked form, which runs prefill chunks on tensor cores. `delta_net.py` calls it.

A prefill chunk is cut into tiles of tokens. Within a tile that starts from state S, let g be the
decay so far, and G[i, j] = g[i] / g[j] for j <= i. The rows of D are the tokens' corrections:

    A = beta * G * K Kᵀ, below the diagonal;  T = (I + A)⁻¹ diag(beta);  P = G * Q Kᵀ
    D = T (V - g * K S);  out = g * Q S + P D;  S = g[last] S + Kᵀ (G[last] * D)

T and P do not depend on S, so one kernel computes them for all tiles at once, and the next takes
the tiles in order. Both are triangular, so the same formulas hold for any run of a tile's tokens.
That is how a state is stored after a token in the middle of a tile.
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


class Tiles(NamedTuple):
    conv_tokens: int
    conv_warps: int
    tokens: int
    solve_warps: int
    columns: int  # of one head's state, for each program that takes the tiles in order
    warps: int
    stages: int


TILES = {
    "hopper": Tiles(32, 4, 64, 4, 32, 4, 3),
    "other": Tiles(32, 4, 32, 4, 16, 4, 3),  # holds the matmuls' operands in registers
    "large keys": Tiles(16, 8, 16, 8, 16, 8, 1),  # in float32, or longer than Qwen's
}
_MIN_LOG_DECAY = tl.constexpr(-30.0)  # forgets everything, and keeps a tile's sums precise
_WRITES_AT_ONCE = tl.constexpr(1024)


def run_chunks(
    inputs: DeltaInputs, starts: Tensor, out: Tensor, capability: tuple[int, int]
) -> None:
    """Write the rows of `out` that follow the decodes, and the states."""
    weights, qkvz, ba, states, reads, writes, decodes = inputs
    config, fixed = weights.config, constants(weights.config)
    tokens, chunks, heads = qkvz.shape[0], starts.shape[0] - 1, config.value_heads
    kind = "hopper" if capability == (9, 0) else "other"
    if qkvz.itemsize == 4 or config.key_dim > 128:
        kind = "large keys"
    tile, block_k = TILES[kind], max(next_power_of_2(config.key_dim), 16)
    mixed = qkvz.new_empty((tokens, config.channels))
    conv_tiles = (tokens - decodes) // tile.conv_tokens + chunks
    _prefill_conv_kernel[2 * config.key_heads + heads, conv_tiles](
        qkvz, weights.conv, states, reads, writes, starts, mixed, decodes, chunks, **fixed.sizes,
        **fixed.conv, TILE=tile.conv_tokens, num_warps=tile.conv_warps,
    )  # fmt: skip
    triangles = qkvz.new_empty((tokens, heads, 2, tile.tokens))  # each token's rows of T and P
    log_decays = qkvz.new_empty((heads, tokens), dtype=torch.float32)
    _solve_kernel[heads, (tokens - decodes) // tile.tokens + chunks](
        mixed, ba, weights.a_log, weights.dt_bias, starts, triangles, log_decays, tokens, decodes,
        chunks, **fixed.sizes, **fixed.gates, BLOCK_K=block_k, TILE=tile.tokens,
        num_warps=tile.solve_warps,
    )  # fmt: skip
    _chunked_rule_kernel[cdiv(config.value_dim, tile.columns), heads, chunks](
        mixed, triangles, log_decays, states, reads, writes, starts, out, tokens, decodes,
        **fixed.sizes, **fixed.rule, BLOCK_K=block_k, BLOCK_V=tile.columns, TILE=tile.tokens,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _find_tile(tile, starts_ptr, decodes, chunks, TILE: tl.constexpr):
    """Return a tile's chunk, the chunk's first token, the tile's first token and the chunk's end.

    Chunk c's tiles are numbered from starts[c] // TILE + c. That may leave an empty tile after it.
    """
    low, high = chunks * 0, chunks
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(starts_ptr + middle) // TILE + middle > tile
        low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
    offset, stop = tl.load(starts_ptr + low), decodes + tl.load(starts_ptr + low + 1)
    return low, decodes + offset, decodes + offset + (tile - offset // TILE - low) * TILE, stop


@triton.jit
def _next_write(writes_ptr, start, stop):
    """Return the first token from `start` on that stores a state, or `stop` if none does."""
    found = stop
    while start < found:
        tokens = start + tl.arange(0, _WRITES_AT_ONCE)
        slots = tl.load(writes_ptr + tokens, mask=tokens < stop, other=0)
        found = tl.min(tl.where(slots > 0, tokens, stop), 0)
        start += _WRITES_AT_ONCE
    return found


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "decodes", "chunks"])
def _prefill_conv_kernel(
    qkvz_ptr, weight_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr, mixed_ptr, decodes, chunks,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, QK_STEP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Convolve a tile. A chunk's first tile reads the old history, so it writes the new ones."""
    tl.static_assert(TILE >= TAPS)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + VALUE_HEADS * VALUE_DIM
    MATRICES: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    STATE_SIZE: tl.constexpr = MATRICES + (TAPS - 1) * CHANNELS
    head = tl.program_id(0)
    chunk, first, start, stop = _find_tile(tl.program_id(1), starts_ptr, decodes, chunks, TILE)
    if start >= stop:
        return
    columns, channels, is_channel = locate_head(
        head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, QK_STEP, K, V, VZ_STEP, BLOCK
    )
    history, rows = states_ptr + MATRICES + channels, tl.arange(0, TILE)[:, None]
    old = history + tl.load(reads_ptr + decodes + chunk).to(tl.int64) * STATE_SIZE
    inputs = qkvz_ptr + start.to(tl.int64) * WIDTH + columns
    mask, total = is_channel & (start + rows < stop), tl.zeros([TILE, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        # The later of two loads decides the layout of their product, so the weight comes first.
        weight = tl.load(weight_ptr + channels * TAPS + tap, mask=is_channel, other=0.0)
        sources = rows + tap - (TAPS - 1)
        x = tl.load(inputs + sources * WIDTH, mask=mask & (start + sources >= first), other=0.0)
        total += x.to(tl.float32) * weight.to(tl.float32)
    if start == first:
        for tap in tl.static_range(TAPS - 1):
            weight = tl.load(weight_ptr + channels * TAPS + tap, mask=is_channel, other=0.0)
            is_old = is_channel & (rows + tap < TAPS - 1)
            earlier = tl.load(old + (rows + tap) * CHANNELS, mask=is_old, other=0.0)
            total += earlier * weight.to(tl.float32)
    mixed = mixed_ptr + start.to(tl.int64) * CHANNELS + rows * CHANNELS + channels
    tl.store(mixed, activate(total, head, KEY_HEADS), mask=mask)

    if start == first:
        taps = tl.arange(0, BLOCK_TAPS)[:, None]
        is_tap, token = is_channel & (taps < TAPS - 1), _next_write(writes_ptr, first, stop)
        while token < stop:
            offsets = (token - first + taps - (TAPS - 2)).to(tl.int64)
            new = tl.load(inputs + offsets * WIDTH, mask=is_tap & (offsets >= 0), other=0.0)
            kept = tl.load(old + (offsets + TAPS - 1) * CHANNELS, is_tap & (offsets < 0), other=0.0)
            tl.debug_barrier()  # the last token may write the slot that the chunk reads
            slot = history + tl.load(writes_ptr + token).to(tl.int64) * STATE_SIZE
            tl.store(slot + taps * CHANNELS, new.to(tl.float32) + kept, mask=is_tap)
            token = _next_write(writes_ptr, token + 1, stop)


@triton.jit
def _invert(lower, DTYPE: tl.constexpr, TILE: tl.constexpr):
    """Return (I + lower)⁻¹, by doubling the size of the diagonal blocks that are inverted.

    A series of powers would take as many matmuls, and overflow when a prompt repeats a token.
    """
    distance = tl.arange(0, TILE)[:, None] ^ tl.arange(0, TILE)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0)).to(DTYPE)
    lower, size = lower.to(DTYPE), 2
    while size < TILE:
        corners = tl.where((distance >= size) & (distance < 2 * size), lower, 0.0).to(DTYPE)
        half = tl.dot(inverse, corners, input_precision="ieee").to(DTYPE)
        inverse -= tl.dot(half, inverse, input_precision="ieee").to(DTYPE)
        size *= 2
    return inverse


@kernel(do_not_specialize=["starts_ptr", "tokens", "decodes", "chunks"])
def _solve_kernel(
    mixed_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, starts_ptr, triangles_ptr, log_decays_ptr, tokens,
    decodes, chunks,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, A: tl.constexpr, BA_STEP: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Compute T, P and log g for one tile and one value head."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head = tl.program_id(0)
    _, _, start, stop = _find_tile(tl.program_id(1), starts_ptr, decodes, chunks, TILE)
    if start >= stop:
        return
    indices, keys = tl.arange(0, TILE), tl.arange(0, BLOCK_K)[None, :]
    # Rows past the end repeat the last token. No earlier row depends on them.
    rows, is_row = tl.minimum(start + indices, stop - 1).to(tl.int64), start + indices < stop
    queries = mixed_ptr + rows[:, None] * (2 * KEYS + VALUE_HEADS * VALUE_DIM) + keys
    queries += head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    q = tl.load(queries, mask=keys < KEY_DIM, other=0.0)
    k = tl.load(queries + KEYS, mask=keys < KEY_DIM, other=0.0)
    log_decay, beta = load_gates(
        ba_ptr, a_log_ptr, dt_bias_ptr, rows, head, KEY_HEADS, VALUE_HEADS, A, BA_STEP
    )
    log_decay = tl.cumsum(tl.where(log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, log_decay), 0)
    tl.store(log_decays_ptr + head * tokens + rows, log_decay, mask=is_row)

    below = indices[:, None] - indices[None, :]
    decays = tl.where(below >= 0, tl.exp(log_decay[:, None] - log_decay[None, :]), 0.0)
    triangles = triangles_ptr + (rows[:, None] * VALUE_HEADS + head) * (2 * TILE) + indices[None, :]
    scores = tl.dot(q, k.T, input_precision="ieee") * decays
    tl.store(triangles + TILE, scores, mask=is_row[:, None])
    overlaps = tl.dot(k, k.T, input_precision="ieee") * decays * beta[:, None]
    # No value exceeds 1, so float16 has the range, and it is more precise than bfloat16.
    DTYPE: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    inverse = _invert(tl.where(below > 0, overlaps, 0.0), DTYPE, TILE)
    tl.store(triangles, inverse.to(tl.float32) * beta[None, :], mask=is_row[:, None])


@kernel(do_not_specialize=["reads_ptr", "writes_ptr", "starts_ptr", "tokens", "decodes"])
def _chunked_rule_kernel(
    mixed_ptr, triangles_ptr, log_decays_ptr, states_ptr, reads_ptr, writes_ptr, starts_ptr,
    out_ptr, tokens, decodes,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, STATE_SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Take a chunk's tiles in order, with a few columns of one head's state in registers."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    DTYPE: tl.constexpr = mixed_ptr.dtype.element_ty
    head, chunk = tl.program_id(1), tl.program_id(2)
    first, stop = decodes + tl.load(starts_ptr + chunk), decodes + tl.load(starts_ptr + chunk + 1)
    indices, keys = tl.arange(0, TILE), tl.arange(0, BLOCK_K)
    values = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    is_key, is_value = keys[None, :] < KEY_DIM, values < VALUE_DIM
    values += head * VALUE_DIM
    state_offsets = values * KEY_DIM + keys[:, None]  # S is stored transposed
    in_state = (keys[:, None] < KEY_DIM) & is_value
    read_slot = tl.load(reads_ptr + decodes + chunk).to(tl.int64)
    state = tl.load(states_ptr + read_slot * STATE_SIZE + state_offsets, mask=in_state, other=0.0)
    row_offsets = indices[:, None] * (2 * KEYS + VALUES)
    q_offsets = row_offsets + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
    triangle_offsets = (indices[:, None] * VALUE_HEADS + head) * (2 * TILE) + indices[None, :]
    log_decays_ptr += head * tokens

    start = first
    while start < stop:  # a run of tokens ends where a state is stored
        end = tl.minimum(_next_write(writes_ptr, start, stop) + 1, stop)
        skipped = (start - first) % TILE
        log_before = tl.load(log_decays_ptr + start - 1, mask=skipped > 0, other=0.0)
        for tile in range(start - skipped, end, TILE):
            row = tl.cast(tile, tl.int64)
            in_run = (tile + indices >= start) & (tile + indices < end)
            is_row, mixed = in_run[:, None], mixed_ptr + row * (2 * KEYS + VALUES)
            triangles = triangles_ptr + row * (VALUE_HEADS * 2 * TILE) + triangle_offsets
            q = tl.load(mixed + q_offsets, mask=is_row & is_key, other=0.0)
            k = tl.load(mixed + KEYS + q_offsets, mask=is_row & is_key, other=0.0)
            v = tl.load(mixed + 2 * KEYS + row_offsets + values, mask=is_row & is_value, other=0.0)
            inverse = tl.load(triangles, mask=is_row, other=0.0)
            scores = tl.load(triangles + TILE, mask=is_row, other=0.0)
            log_decay = tl.load(log_decays_ptr + tile + indices, mask=in_run, other=0.0)
            log_last = tl.load(log_decays_ptr + tl.minimum(tile + TILE, end) - 1)
            so_far = tl.where(in_run, tl.exp(log_decay - log_before), 0.0)[:, None]
            to_last = tl.where(in_run, tl.exp(log_last - log_decay), 0.0)[:, None]

            rounded = state.to(DTYPE)
            errors = v.to(tl.float32) - so_far * tl.dot(k, rounded, input_precision="ieee")
            deltas = tl.dot(inverse, errors.to(DTYPE), input_precision="ieee")
            out = so_far * tl.dot(q, rounded, input_precision="ieee")
            out = tl.dot(scores, deltas.to(DTYPE), out, input_precision="ieee")
            outputs = out_ptr + row * VALUES + indices[:, None] * VALUES + values
            tl.store(outputs, out * SCALE, mask=is_row & is_value)
            state *= tl.exp(log_last - log_before)
            state = tl.dot(k.T, (deltas * to_last).to(DTYPE), state, input_precision="ieee")
            log_before = tl.zeros_like(log_before)
        write_slot = tl.load(writes_ptr + end - 1).to(tl.int64)
        if write_slot > 0:
            tl.store(states_ptr + write_slot * STATE_SIZE + state_offsets, state, mask=in_state)
        start = end

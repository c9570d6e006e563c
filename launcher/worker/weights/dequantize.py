"""Dequantizes a piece of an 8-bit or 4-bit matrix that the device cannot keep quantized."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from launcher.worker.weights.arrays import from_numpy, to_numpy
from server.core.buffer import Buffer, BufferOps
from server.layers.parameters import WORD, Piece
from server.layers.quantization.packed import INPUT_MAJOR, packing_of, stored_pieces

Read = Callable[[Piece], Buffer]
_E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def dequantize(piece: Piece, read_values: Read, read_others: Read, ops: BufferOps) -> Buffer:
    """Return the piece in float32. `read_others` reads its scales, zero points and indices."""
    if piece.four_bit:
        return from_numpy(ops, _dequantize_4_bit(piece, read_values, read_others, ops))
    assert piece.scale is not None
    values, source = to_numpy(ops, read_values(piece)), piece.scale.source
    scales = to_numpy(ops, read_others(Piece(source, tuple((0, size) for size in source.shape))))
    # Expand the scales by position in the whole tensor, since a piece may cut through a block.
    for axis, (span, block) in enumerate(zip(piece.spans, piece.scale.block, strict=True)):
        if scales.shape[axis] > 1:
            scales = scales.take(np.arange(*span) // block, axis)
    with np.errstate(all="ignore"):  # verification names a weight that is not finite
        return from_numpy(ops, values * scales)


def _dequantize_4_bit(
    piece: Piece, read_values: Read, read_others: Read, ops: BufferOps
) -> NDArray[Any]:
    (top, bottom), (left, right) = piece.spans  # the piece may begin inside a packed word
    whole = replace(piece, spans=((top - top % WORD, bottom), (left - left % WORD, right)))
    packing, (stored, *others) = packing_of(whole), stored_pieces(whole)
    scales, zeros, groups, global_scale = (
        None if role is None else to_numpy(ops, read_others(role)) for role in others
    )
    assert stored is not None and scales is not None
    words = to_numpy(ops, read_values(stored))
    if packing.layout in INPUT_MAJOR:
        words, scales, zeros = words.T, scales.T, None if zeros is None else zeros.T
    if groups is None:
        groups = (np.arange(packing.width) + packing.skip) // packing.group_size
    elif (indices := others[2]) and (groups.min() < 0 or groups.max() >= indices.bound):
        raise ValueError(f"{indices.source.name} names a group that does not exist.")
    if (factor := others[3]) and global_scale is not None:
        codes = np.stack((words & 15, words >> 4), 2).reshape(len(words), -1)
        with np.errstate(all="ignore"):
            if factor.reciprocal:
                global_scale = np.where(np.isinf(global_scale), np.nan, 1 / global_scale)
            weights = _E2M1[codes[:, : packing.width]] * (scales * global_scale)[:, groups]
        return cast(NDArray[Any], weights[top % WORD :, left % WORD :])
    is_awq = packing.layout == "awq"
    nibbles = _nibbles(words, is_awq) if is_awq else _nibbles(words.T, is_awq).T
    values = nibbles[: packing.height, : packing.width].astype(np.float32)
    if zeros is None:
        values -= 8
    else:
        values -= ((_nibbles(zeros, is_awq)[: packing.height] + packing.zero_bias) & 15)[:, groups]
    with np.errstate(all="ignore"):
        values *= scales[:, groups]
    return values[top % WORD :, left % WORD :]


def _nibbles(words: NDArray[Any], is_awq: bool) -> NDArray[Any]:
    """Unpack each row of words to eight rows of values. AWQ keeps the even ones in the low half."""
    shifts = 4 * np.array((0, 4, 1, 5, 2, 6, 3, 7) if is_awq else range(WORD), np.int32)
    nibbles: NDArray[Any] = (words[:, None] >> shifts[:, None]) & 15
    return nibbles.reshape(-1, words.shape[1])

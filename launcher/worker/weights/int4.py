"""Dequantizes a piece of a 4-bit matrix for a reader, if the device cannot keep it packed."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor

from server.layers.parameters import WORD, Piece
from server.layers.quantization.packed import PackedMatrix, packing_of, stored_pieces
from server.platforms.torch_ops.packed import dequantize


def dequantize_piece(piece: Piece, read: Callable[[Piece], Tensor]) -> Tensor:
    """Return the piece in float32. It may begin inside a packed word."""
    (top, bottom), (left, right) = piece.spans
    whole = replace(piece, spans=((top - top % WORD, bottom), (left - left % WORD, right)))
    roles = stored_pieces(whole)
    values, scales, zeros, indices = (None if role is None else read(role) for role in roles)
    assert values is not None and scales is not None
    groups = roles[-1]
    if groups and indices is not None and (indices.min() < 0 or indices.max() >= groups.bound):
        raise ValueError(f"{groups.source.name} names a group that does not exist.")
    matrix = PackedMatrix(packing_of(whole), values, scales, zeros, indices)
    return dequantize(matrix)[top % WORD :, left % WORD :]

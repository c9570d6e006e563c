"""Widens a piece of a 4-bit matrix on its way in, where it cannot stay as it is stored."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor

from server.layers.parameters import WORD, Piece
from server.layers.quantization.packed import PackedMatrix, packing_of, stored_pieces
from server.platforms.torch_ops.packed import dequantize


def dequantize_piece(piece: Piece, read: Callable[[Piece], Tensor]) -> Tensor:
    """In float32. The piece may begin inside a word."""
    (top, bottom), (left, right) = piece.spans
    whole = replace(piece, spans=((top - top % WORD, bottom), (left - left % WORD, right)))
    roles = stored_pieces(whole)
    values, scales, zeros, indices = (None if role is None else read(role) for role in roles)
    assert values is not None and scales is not None
    listed = roles[-1]
    if listed and indices is not None and (indices.min() < 0 or indices.max() >= listed.bound):
        raise ValueError(f"{listed.source.name} names a group that does not exist.")
    matrix = PackedMatrix(packing_of(whole), values, scales, zeros, indices)
    return dequantize(matrix)[top % WORD :, left % WORD :]

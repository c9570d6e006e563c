"""Splits a rank's parameters into transfers, which commit and scan run on threads."""

from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from math import prod
from typing import NamedTuple

from server.core.buffer import ITEMSIZE, BufferOps
from server.core.device import TRANSFER_BYTES
from server.layers.parameters import Parameter, Piece, Span

OnProgress = Callable[[int, int], None]  # takes the bytes done and the total
_SAMPLE_ELEMENTS = 2048


class Transfer(NamedTuple):
    """Pieces that together fit one buffer, and fill consecutive rows of a parameter."""

    parameter: str
    row: int
    height: int
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        """The size in the files."""
        return sum(piece.nbytes for piece in self.pieces)

    def split(self) -> Iterator["Transfer"]:
        """Yield a transfer for each piece."""
        row = self.row
        for piece in self.pieces:
            yield Transfer(self.parameter, row, piece.height, (piece,))
            row += piece.height


Work = Callable[[Transfer], None]


def ends_of(piece: Piece) -> tuple[Span, ...]:
    """Return a piece's first and last few rows, which the content check compares."""
    return _ends(piece.height, piece.spans[1:], piece.interleaved)


@lru_cache(256)  # A mixture of experts has thousands of pieces, but only a few shapes.
def _ends(height: int, inner_spans: tuple[Span, ...], head_size: int) -> tuple[Span, ...]:
    width = prod(stop - start for start, stop in inner_spans)
    rows = head_size or max(1, _SAMPLE_ELEMENTS // width)
    return ((0, height),) if height <= 2 * rows else ((0, rows), (height - rows, height))


def transfers(layout: Iterable[Parameter], mapped: Container[str] = ()) -> Iterator[Transfer]:
    """Cut large pieces, and merge small neighbours, such as a layer's experts.

    The pieces of a parameter in `mapped` are separate blocks in memory, so they are not merged.
    """
    for parameter in layout:
        name, first, row, room = parameter.name, 0, 0, 0
        pieces: list[Piece] = []
        for piece, nbytes in _cut_pieces(parameter):
            if pieces and (
                nbytes > room or name in mapped or piece.source.file != pieces[0].source.file
            ):
                yield Transfer(name, first, row - first, tuple(pieces))
                first, pieces = row, []
            room = (room if pieces else TRANSFER_BYTES) - nbytes
            pieces.append(piece)
            row += piece.height
        yield Transfer(name, first, row - first, tuple(pieces))


def _cut_pieces(parameter: Parameter) -> Iterator[tuple[Piece, int]]:
    """Yield pieces that each fit one buffer, with the bytes that it takes to convert them."""
    for piece in parameter.pieces:
        source, height = piece.source, piece.height
        # Scaling goes through float32.
        itemsize = 4 if piece.scale else max(ITEMSIZE[source.dtype], ITEMSIZE[parameter.dtype])
        unit = piece.interleaved or 1  # a head is reordered as a whole
        row_bytes = prod((piece if piece.four_bit else source).shape[1:]) * itemsize
        step = max(1, TRANSFER_BYTES // (row_bytes * unit)) * unit
        for start in range(0, height, step):
            stop = min(start + step, height)
            yield piece if step >= height else piece.part((start, stop)), (stop - start) * row_bytes


def commit_pool(threads: int, ops: BufferOps) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "commit", ops.use_one_core)

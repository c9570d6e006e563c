"""Splits a rank's parameters into transfers, which commit and scan run on threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from server.core.buffer import ITEMSIZE, BufferOps
from server.core.device import TRANSFER_BYTES
from server.layers.parameters import Parameter, Piece

OnProgress = Callable[[int, int], None]  # takes the bytes done and the total
_SAMPLE_ELEMENTS = 2048


class Transfer(NamedTuple):
    """A piece small enough for one buffer, and the rows of a parameter that it fills."""

    parameter: str
    row: int
    piece: Piece

    @property
    def height(self) -> int:
        return self.piece.rows[1] - self.piece.rows[0]

    def part(self, start: int, count: int) -> "Transfer":
        first = self.piece.rows[0] + start
        spans = ((first, min(first + count, self.piece.rows[1])), *self.piece.spans[1:])
        return Transfer(self.parameter, self.row + start, replace(self.piece, spans=spans))

    def ends(self) -> list["Transfer"]:
        """Return the first and the last few rows, which the content check compares."""
        rows = self.piece.interleaved or max(1, _SAMPLE_ELEMENTS // prod(self.piece.shape[1:]))
        return [self.part(start, rows) for start in {0, max(0, self.height - rows)}]


Work = Callable[[Transfer], None]


def transfers(layout: Iterable[Parameter]) -> Iterator[Transfer]:
    for parameter in layout:
        row = 0
        for piece in parameter.pieces:
            whole, source = Transfer(parameter.name, row, piece), piece.source
            # Scaling goes through float32.
            itemsize = 4 if piece.scale else max(ITEMSIZE[source.dtype], ITEMSIZE[parameter.dtype])
            unit = piece.interleaved or 1  # a head is reordered as a whole
            width = prod((piece if piece.int4 else source).shape[1:])
            step = max(1, TRANSFER_BYTES // (width * itemsize * unit)) * unit
            for start in range(0, whole.height, step):
                yield whole.part(start, step)
            row += whole.height


def commit_pool(threads: int, ops: BufferOps) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "commit", ops.use_one_core)

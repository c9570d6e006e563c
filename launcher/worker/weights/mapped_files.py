"""Serves weights straight from their memory-mapped files, until there is time to copy them."""

import mmap
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

from launcher.checkpoint.plan import WeightFile
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import is_verbatim
from server.core.buffer import ITEMSIZE, Buffer, BufferOps
from server.layers.parameters import MATRICES, Parameter, Piece, Span
from server.platforms.host_memory import Region

_COPY_BYTES = 32 << 20  # a multiple of the huge page
_SMALL_GAP = 1 << 16  # mapping a gap this small costs less than a second mapping


class MappedFiles:
    """Address space laid out like the files, so that addresses are final before the files exist.

    It holds zeros at first, the files' pages after `attach`, and private copies after `detach`.
    """

    def __init__(
        self, files: tuple[WeightFile, ...], layout: Iterable[Parameter], ops: BufferOps
    ) -> None:
        self._ops = ops
        self._files: OpenFiles | None = None  # while any of their pages is mapped
        self._lock = threading.Lock()
        candidates = [parameter for parameter in layout if _is_mappable(parameter)]
        shared = _sharing_bytes(candidates)
        chosen = [parameter for parameter in candidates if parameter.name not in shared]
        used = {piece.source.file for parameter in chosen for piece in parameter.pieces}
        self._regions = {file: Region(_whole_pages(files[file].size)) for file in used}
        self.blocks = {p.name: [self._view(piece, p.dtype) for piece in p.pieces] for p in chosen}
        self._extents = _extents(piece for parameter in chosen for piece in parameter.pieces)
        self.nbytes = sum(stop - start for _, (start, stop) in self._extents)

    @property
    def is_attached(self) -> bool:
        return self._files is not None

    def attach(self, files: OpenFiles) -> None:
        self._files = files
        for file, (start, stop) in self._extents:
            self._regions[file].map_file(files.descriptors[file], start, stop)

    def check_unchanged(self) -> None:
        """Raise if a mapped file was written, since the write would show through the mapping."""
        with self._lock:
            if self._files is not None:
                self._files.check_unchanged()

    def writer_is_waiting(self) -> bool:
        return self._files is not None and self._files.writer_is_waiting()

    def detach(self) -> Iterator[int]:
        """Copy the files' pages, and yield the bytes copied at intervals. Steps may run meanwhile.

        The caller may poll every file at each yield, so small copies are reported together.
        """
        if (files := self._files) is None:
            return
        copied = 0
        for file, (first, last) in self._extents:
            cuts = range(first - first % _COPY_BYTES + _COPY_BYTES, last, _COPY_BYTES)
            for start, stop in pairwise((first, *cuts, last)):
                self._regions[file].replace(start, stop, partial(_read_pages, files, file, start))
                if (copied := copied + stop - start) >= _COPY_BYTES:
                    yield copied
                    copied = 0
        if copied:
            yield copied
        with self._lock:  # so that no step checks the files once a writer may change them
            files.check_unchanged()
            self._files = None
        files.end_leases()

    def discard(self) -> None:
        """Release the files without copying, before a commit that will write every weight."""
        if (files := self._files) is not None:
            for file, extent in self._extents:
                self._regions[file].replace(*extent, lambda _: None)
            self._files = None
            files.end_leases()

    def _view(self, piece: Piece, dtype: str) -> Buffer:
        start, _ = piece.source.byte_span(piece.rows)
        return self._ops.wrap(self._regions[piece.source.file].memory[start:], dtype, piece.shape)


def _read_pages(files: OpenFiles, file: int, start: int, pages: memoryview) -> None:
    try:
        files.read_into(file, start, pages[: files.files[file].size - start])
    finally:
        files.check_file_unchanged(file)


def _is_mappable(parameter: Parameter) -> bool:
    """Check that no piece needs converting. Only a matrix may be mapped in several blocks."""
    return (parameter.kind in MATRICES or len(parameter.pieces) == 1) and all(
        is_verbatim(piece, parameter.dtype) and piece.source.offset % ITEMSIZE[parameter.dtype] == 0
        for piece in parameter.pieces
    )


def _sharing_bytes(parameters: list[Parameter]) -> set[str]:
    """Find parameters that share bytes, as in a pickle. An update may make them differ."""
    ranges = sorted(
        (piece.source.file, *piece.source.byte_span(piece.rows), parameter.name)
        for parameter in parameters
        for piece in parameter.pieces
    )
    shared, reached = set(), (-1, 0)
    for file, start, stop, name in ranges:
        if (file, start) < reached:
            shared.add(name)
        reached = max(reached, (file, stop))
    return shared


def _extents(pieces: Iterable[Piece]) -> list[tuple[int, Span]]:
    """List the ranges of whole pages that hold the pieces, each with its file."""
    extents: list[tuple[int, Span]] = []
    for file, (first, last) in sorted((p.source.file, p.source.byte_span(p.rows)) for p in pieces):
        start = first - first % mmap.PAGESIZE
        if extents and extents[-1][0] == file and start - extents[-1][1][1] < _SMALL_GAP:
            start = extents.pop()[1][0]
        extents.append((file, (start, _whole_pages(last))))
    return extents


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE

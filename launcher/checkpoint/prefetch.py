"""The `prefetch` phase: pulls the planned bytes into the page cache, ahead of `commit`."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.plan import LoadPlan
from launcher.checkpoint.threads import map_threads
from launcher.progress import Progress
from server.errors import LaunchError

PIECE_BYTES = 16 << 20
_PAGE = 4096  # a smaller gap between two ranges is read with them anyway
_WINDOW_POLL_SECONDS = 0.01


class ByteRange(NamedTuple):
    path: str
    start: int
    stop: int


class _Batch(NamedTuple):
    """What one thread reads in one go, and where that lies in the order of use."""

    ranges: list[ByteRange]
    start: int
    stop: int


def prefetch(
    checkpoint: Checkpoint,
    progress: Progress,
    *,
    threads: int,
    window: int,
    consumed: Callable[[], int],
) -> None:
    """Stay at most `window` bytes ahead of `consumed()`, lest the checkpoint evict itself."""
    if checkpoint.plan:
        ranges = planned_ranges(checkpoint.plan)
    else:
        ranges = [ByteRange(file.path, 0, file.size) for file in checkpoint.files]
    progress.total = sum(stop - start for _, start, stop in ranges)
    window = max(window, _PAGE)
    over = threading.Event()

    def pull(batch: _Batch) -> None:
        while batch.stop > consumed() + window:
            progress.advance()
            if over.wait(_WINDOW_POLL_SECONDS):
                return
        if batch.stop > consumed():
            for byte_range in _coalesce(batch.ranges):
                read_through(byte_range)
        progress.advance(batch.stop - batch.start)

    try:
        map_threads(pull, list(_batches(ranges, min(PIECE_BYTES, window))), threads, progress)
    finally:
        over.set()


def planned_ranges(plan: LoadPlan) -> list[ByteRange]:
    """Each stored tensor once, in the order of use. Between them, the ranks read all of it."""
    sources = (
        source
        for parameter in plan.ranks[0]
        for piece in parameter.pieces
        for source in (piece.scale and piece.scale.source, piece.source)
        if source and source.file >= 0
    )
    ranges = (ByteRange(plan.files[s.file].path, *s.byte_span((0, s.shape[0]))) for s in sources)
    return list(dict.fromkeys(ranges))


def read_through(byte_range: ByteRange) -> None:
    """`sendfile` to the null device fills the page cache without copying a byte."""
    path, position, stop = byte_range
    with open(path, "rb", buffering=0) as file, open(os.devnull, "wb", buffering=0) as null:
        while position < stop:
            sent = os.sendfile(null.fileno(), file.fileno(), position, stop - position)
            if not sent:
                raise LaunchError(f"{path} has shrunk since its header was read.")
            position += sent


def _batches(ranges: Iterable[ByteRange], size: int) -> Iterator[_Batch]:
    batch: list[ByteRange] = []
    start = position = 0
    for path, first, last in ranges:
        offset = first
        while offset < last:
            length = min(last - offset, start + size - position)
            batch.append(ByteRange(path, offset, offset + length))
            offset, position = offset + length, position + length
            if position - start == size:
                yield _Batch(batch, start, position)
                batch, start = [], position
    if batch:
        yield _Batch(batch, start, position)


def _coalesce(ranges: list[ByteRange]) -> list[ByteRange]:
    merged: list[ByteRange] = []
    for current in sorted(ranges):
        if merged and merged[-1].path == current.path and current.start - merged[-1].stop < _PAGE:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, current.stop))
        else:
            merged.append(current)
    return merged

"""The `prefetch` phase: reads the planned bytes into the page cache, ahead of `commit`."""

import marshal
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, NamedTuple

from launcher.checkpoint.plan import LoadPlan
from launcher.tasks.progress import Progress
from server.errors import LaunchError

BATCH_BYTES = 16 << 20
_PAGE_BYTES = 4096  # the kernel reads a smaller gap between two ranges anyway
_MAX_IN_FLIGHT = 256  # enough batches to keep a fast disk busy while this thread lacks the GIL
_POLL_MILLISECONDS = 10


class ByteRange(NamedTuple):
    path: str
    start: int
    stop: int


class _Batch(NamedTuple):
    """One job for a reader thread. `start` and `stop` count bytes of all ranges, in order."""

    ranges: list[ByteRange]
    start: int
    stop: int


def planned_ranges(plan: LoadPlan, ranks: range | None = None) -> list[ByteRange]:
    """Return the byte ranges that `ranks` read (by default, all ranks), in order of use.

    All ranks together read each tensor whole. A subset reads only its own rows of a tensor, unless
    the tensor is sharded by columns or quantized.
    """
    layouts = [plan.ranks[rank] for rank in ranks or range(len(plan.ranks))]
    reads_all = len(layouts) == len(plan.ranks)
    parameters = layouts[0] if reads_all else chain.from_iterable(zip(*layouts, strict=True))
    ranges = []
    for piece in (piece for parameter in parameters for piece in parameter.pieces):
        sources = piece.sources
        for source in sources:
            if source.file >= 0:  # dummy weights have no file
                rows = (0, source.shape[0]) if reads_all or len(sources) > 1 else piece.rows
                ranges.append(ByteRange(plan.files[source.file].path, *source.byte_span(rows)))
    return list(dict.fromkeys(ranges))


def prefetch(
    ranges: list[ByteRange],
    progress: Progress,
    *,
    threads: int,
    window: int,
    consumed: Callable[[], int],
) -> None:
    """Read the ranges in order, through a child process.

    Stay at most `window` bytes ahead of `consumed()`, so that unread pages are not evicted.
    """
    progress.total = sum(stop - start for _, start, stop in ranges)
    window = max(window, _PAGE_BYTES)
    waiting = deque(_batches(ranges, min(BATCH_BYTES, window)))
    in_flight: deque[int] = deque()  # the size of each batch
    with _reader(threads) as (requests, replies):
        while waiting or in_flight:
            limit = consumed() + window
            while waiting and len(in_flight) < _MAX_IN_FLIGHT and waiting[0].stop <= limit:
                batch = waiting.popleft()
                if batch.stop > consumed():
                    _send(requests, _coalesce(batch.ranges))
                    in_flight.append(batch.stop - batch.start)
                else:  # `commit` has already read it
                    progress.advance(batch.stop - batch.start)
            progress.advance(sum(in_flight.popleft() for _ in range(_count_done(replies))))


@contextmanager
def _reader(threads: int) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Run the child process, and yield its stdin and stdout."""
    script = Path(__file__).with_name("prefetch_process.py")
    command = [sys.executable, "-I", "-S", str(script), str(threads)]
    # A separate process group keeps Ctrl-C from reaching the child.
    with Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, process_group=0) as child:
        assert child.stdin and child.stdout
        try:
            yield child.stdin, child.stdout
        finally:
            child.kill()


def _send(pipe: IO[bytes], ranges: list[ByteRange]) -> None:
    with suppress(BrokenPipeError):  # `_count_done` reports that the child has died
        pipe.write(marshal.dumps(list(map(tuple, ranges))))


def _count_done(replies: IO[bytes]) -> int:
    """Wait briefly for the child, and return how many batches it has finished."""
    poll = select.poll()
    poll.register(replies, select.POLLIN)
    if not poll.poll(_POLL_MILLISECONDS):
        return 0
    lines = replies.read(1 << 16)
    if not lines or lines.strip():
        failure = lines.strip().partition(b"\n")[0].decode(errors="replace")
        raise LaunchError(failure or "The prefetch process was killed.")
    return len(lines)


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
    for path, start, stop in sorted(ranges):
        if merged and merged[-1].path == path and start - merged[-1].stop < _PAGE_BYTES:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, stop))
        else:
            merged.append(ByteRange(path, start, stop))
    return merged

"""The `prefetch` phase: pulls the planned bytes into the page cache, ahead of `commit`."""

import marshal
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, NamedTuple

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.plan import LoadPlan
from launcher.tasks.progress import Progress
from server.errors import LaunchError

PIECE_BYTES = 16 << 20
_PAGE = 4096  # a smaller gap between two ranges is read with them anyway
_QUEUE = 256  # pieces sent ahead, to keep a fast disk busy while this thread lacks the GIL
_POLL_MILLISECONDS = 10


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
    ranks: range | None = None,
) -> None:
    """Stays at most `window` bytes ahead of `consumed()`, so as not to evict unread pages."""
    if checkpoint.plan and ranks and len(ranks) < len(checkpoint.plan.ranks):
        ranges = share_of(checkpoint.plan, ranks)
    elif checkpoint.plan:
        ranges = planned_ranges(checkpoint.plan)
    else:
        ranges = [ByteRange(file.path, 0, file.size) for file in checkpoint.files]
    progress.total = sum(stop - start for _, start, stop in ranges)
    window = max(window, _PAGE)
    waiting = deque(_batches(ranges, min(PIECE_BYTES, window)))
    sent: deque[int] = deque()  # sizes
    with _reader(threads) as (orders, replies):
        while waiting or sent:
            while waiting and len(sent) < _QUEUE and waiting[0].stop <= consumed() + window:
                batch = waiting.popleft()
                if batch.stop > consumed():
                    _send(orders, _coalesce(batch.ranges))
                    sent.append(batch.stop - batch.start)
                else:
                    progress.advance(batch.stop - batch.start)
            progress.advance(sum(sent.popleft() for _ in range(_count_done(replies))))


def planned_ranges(plan: LoadPlan) -> list[ByteRange]:
    """Each stored tensor once, in the order of use. Between them, the ranks read all of it."""
    sources = (
        source
        for parameter in plan.ranks[0]
        for piece in parameter.pieces
        for source in piece.sources
        if source.file >= 0
    )
    ranges = (ByteRange(plan.files[s.file].path, *s.byte_span((0, s.shape[0]))) for s in sources)
    return list(dict.fromkeys(ranges))


def share_of(plan: LoadPlan, ranks: range) -> list[ByteRange]:
    """The rows that those ranks read. A matrix that is split by columns is read whole."""
    ranges = (
        ByteRange(
            plan.files[source.file].path,
            *source.byte_span(piece.rows if len(piece.sources) == 1 else (0, source.shape[0])),
        )
        for parameters in zip(*(plan.ranks[rank] for rank in ranks), strict=True)
        for parameter in parameters
        for piece in parameter.pieces
        for source in piece.sources
        if source.file >= 0
    )
    return list(dict.fromkeys(ranges))


@contextmanager
def _reader(threads: int) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    script = Path(__file__).with_name("prefetch_process.py")
    command = [sys.executable, "-I", "-S", str(script), str(threads)]
    # Its own process group keeps Ctrl-C from reaching it.
    with Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, process_group=0) as process:
        assert process.stdin
        assert process.stdout
        try:
            yield process.stdin, process.stdout
        finally:
            process.kill()


def _send(orders: IO[bytes], ranges: list[ByteRange]) -> None:
    with suppress(BrokenPipeError):  # `_count_done` reports the reader's death
        orders.write(marshal.dumps([tuple(each) for each in ranges]))


def _count_done(replies: IO[bytes]) -> int:
    poll = select.poll()
    poll.register(replies, select.POLLIN)
    if not poll.poll(_POLL_MILLISECONDS):
        return 0
    lines = replies.read(1 << 16)
    if not lines or lines.strip():
        failure = lines.strip().partition(b"\n")[0].decode(errors="replace")
        raise LaunchError(failure or "The process that reads ahead was killed.")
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
    for current in sorted(ranges):
        if merged and merged[-1].path == current.path and current.start - merged[-1].stop < _PAGE:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, current.stop))
        else:
            merged.append(current)
    return merged

"""The `prefetch` phase: reads the planned bytes into the page cache, ahead of `commit`."""

import marshal
import os
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import NamedTuple

from launcher import host
from launcher.checkpoint.plan import LoadPlan
from launcher.tasks.progress import Progress
from server.errors import LaunchError

BATCH_BYTES = 16 << 20
_PAGE_BYTES = 4096  # the kernel reads a smaller gap between two ranges anyway
_MAX_IN_FLIGHT = 256  # enough batches to keep a fast disk busy while this thread lacks the GIL
_POLL_MILLISECONDS = 10
STALL_SECONDS = 30.0  # without one finished batch; `commit` then reads the rest by itself
_EXIT_SECONDS = 1.0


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
    with closing(_Reader(threads)) as reader:
        while waiting or in_flight:
            limit = consumed() + window
            while waiting and len(in_flight) < _MAX_IN_FLIGHT and waiting[0].stop <= limit:
                batch = waiting.popleft()
                if batch.stop > consumed():
                    reader.send(_coalesce(batch.ranges))
                    in_flight.append(batch.stop - batch.start)
                else:  # `commit` has already read it
                    progress.advance(batch.stop - batch.start)
            began, is_idle = host.now(), not in_flight
            progress.advance(sum(in_flight.popleft() for _ in range(reader.count_done())))
            if is_idle:
                progress.idle_seconds += host.now() - began


class _Reader:
    """The child process. No method blocks on it, so a stopped child cannot hold up a load."""

    def __init__(self, threads: int) -> None:
        script = Path(__file__).with_name("prefetch_process.py")
        command = [sys.executable, "-I", "-S", str(script), str(threads)]
        # A separate process group keeps Ctrl-C from reaching the child.
        self._child = Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, process_group=0)
        assert self._child.stdin and self._child.stdout
        self.requests, self.replies = self._child.stdin, self._child.stdout
        os.set_blocking(self.requests.fileno(), False)
        self._unsent = bytearray()
        self._unanswered = 0
        # Polls are counted instead of seconds, which would include a freeze of this process.
        self._silent_polls = 0

    def send(self, ranges: list[ByteRange]) -> None:
        self._unsent += marshal.dumps(list(map(tuple, ranges)))
        self._unanswered += 1
        self._flush()

    def count_done(self) -> int:
        """Wait briefly for the child, and return how many batches it has finished."""
        self._flush()
        poll = select.poll()
        poll.register(self.replies, select.POLLIN)
        if self._unsent:
            poll.register(self.requests, select.POLLOUT)
        if not (events := dict(poll.poll(_POLL_MILLISECONDS))):
            self._check_responsive()
        if self.replies.fileno() not in events:
            return 0
        lines = self.replies.read(1 << 16)
        if not lines or lines.strip():
            failure = lines.strip().partition(b"\n")[0].decode(errors="replace")
            raise LaunchError(failure or "The prefetch process was killed.")
        self._unanswered, self._silent_polls = self._unanswered - len(lines), 0
        return len(lines)

    def close(self) -> None:
        self._child.kill()  # ends a stopped process too
        self.requests.close()
        self.replies.close()
        with suppress(TimeoutExpired):  # It is stuck in a read, and `subprocess` reaps it later.
            self._child.wait(_EXIT_SECONDS)

    def _flush(self) -> None:
        # A full pipe takes the rest later. `count_done` reports a child that has died.
        with suppress(BlockingIOError, BrokenPipeError):
            if self._unsent:
                del self._unsent[: os.write(self.requests.fileno(), self._unsent)]

    def _check_responsive(self) -> None:
        with suppress(ChildProcessError):  # It has just exited, which the next poll shows.
            if os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WNOHANG):
                raise LaunchError("The prefetch process was stopped by a signal.")
        self._silent_polls += bool(self._unanswered)
        if self._silent_polls * _POLL_MILLISECONDS > STALL_SECONDS * 1000:
            raise LaunchError(f"The prefetch process read no batch in {STALL_SECONDS:g} s.")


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

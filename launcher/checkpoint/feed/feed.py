"""Fetches remote files by many ranges at once, while the ranks read what has landed."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from launcher import host
from launcher.checkpoint.feed.chunks import cut, in_order_of_use, tapered
from launcher.checkpoint.feed.ledger import Ledger
from launcher.checkpoint.feed.spool import Spool
from launcher.checkpoint.plan import FeedPlan
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import CancelledWorkError, Progress
from server.layers.parameters import Span

if TYPE_CHECKING:
    from launcher.checkpoint.sources.remote import RemoteRepository

CONNECTIONS = 16  # a store gives each 50 to 100 MB/s
CHUNK_BYTES = 16 << 20
_POLL_SECONDS = 0.01
_SYNC_SECONDS = 1.0


class Feed:
    """The ranks can open its files for as long as it lives."""

    def __init__(
        self,
        repository: "RemoteRepository",
        names: Sequence[str],
        spools: dict[int, Spool],
        used: Sequence[tuple[int, Span]] = (),
        *,
        readers: int = 0,
        window: int = 0,
    ) -> None:
        """`spools` and `used` number the files as `names` does.

        With `readers`, memory holds only the chunks that one of them has yet to pass, and no more
        than `window` bytes of those unless the slowest could not go on otherwise.
        """
        self._repository, self._names, self._spools = repository, names, spools
        self._window = window
        spans = {file: repository.spans(names[file]) for file in spools}
        if repository.reads_ranges:
            chunks = tapered(in_order_of_use(cut(spans, CHUNK_BYTES), used), CONNECTIONS)
        else:
            chunks = cut({file: [(0, spool.size)] for file, spool in spools.items()}, 1 << 62)
        self._sizes = [(c.stop - c.start) * (not spools[c.file].is_cached) for c in chunks]
        self._reach = list(accumulate(self._sizes))  # the memory that it takes to get so far
        readers *= any(self._sizes)
        self._shared = Spool(0)
        self._ledger = Ledger(self._shared.descriptor, len(chunks), readers)
        paths = {file: spool.path for file, spool in spools.items()}
        self.plan = FeedPlan(paths, tuple(chunks), self._shared.path, readers)
        self._held: set[int] = set()  # chunks that have landed in memory
        self._reading: set[int] = set()
        self._freed = 0
        self._ticked_at = self._synced_at = host.now()
        self._ended = threading.Event()

    def run(self, progress: Progress) -> None:
        """Returns once the last byte has landed."""
        chunks = self.plan.chunks
        progress.total = progress.done + sum(chunk.stop - chunk.start for chunk in chunks)
        try:
            map_threads(
                lambda number: self._fetch(number, progress),
                range(len(chunks)),
                CONNECTIONS,
                progress,
                lambda: self._tick(progress),
            )
        finally:
            self._ended.set()
        for spool in self._spools.values():
            spool.publish()
        ctypes.CDLL(None).malloc_trim(0)  # or each connection's arena would keep its buffers

    def discard(self) -> None:
        """Frees its memory and descriptors now: an error's traceback can keep this object alive.

        A thread that was abandoned in `run` then fails, and no one hears of it.
        """
        self._ended.set()
        for spool in self._spools.values():
            spool.drop(0, spool.size)
        self._spools.clear()
        del self._ledger, self._shared

    def _fetch(self, number: int, progress: Progress) -> None:
        while not self._has_room(number):
            if self._ended.wait(_POLL_SECONDS):
                raise CancelledWorkError
        self._reading.add(number)
        chunk = self.plan.chunks[number]
        offset = chunk.start
        for content in self._repository.read(self._names[chunk.file], chunk.start, chunk.stop):
            if self._ended.is_set():
                raise CancelledWorkError
            offset += (written := self._spools[chunk.file].write(offset, content))
            progress.advance(written)
        self._ledger.mark_landed(number)
        self._reading.remove(number)
        if self._sizes[number]:
            self._held.add(number)

    def _has_room(self, number: int) -> bool:
        fits = self._reach[number] - self._freed <= self._window
        return fits or not self.plan.readers or number < self._ledger.wanted

    def _tick(self, progress: Progress) -> None:
        before, self._ticked_at = self._ticked_at, host.now()
        if not self._reading:  # it waits for the ranks, which is no fault of the network's
            progress.note_movement()
            progress.idle_seconds += self._ticked_at - before
        for number in list(self._held) if self.plan.readers else ():
            if self._ledger.is_released(number):
                chunk = self.plan.chunks[number]
                self._spools[chunk.file].drop(chunk.start, chunk.stop)
                self._held.remove(number)
                self._freed += self._sizes[number]
        if self._ticked_at - self._synced_at > _SYNC_SECONDS:  # so that little is left for the end
            for spool in self._spools.values():
                spool.sync()
            self._synced_at = host.now()

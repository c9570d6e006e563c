"""Downloads remote files over many connections. `RemoteRepository` creates the downloader."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from launcher import host
from launcher.checkpoint.plan import FileRange, StreamPlan
from launcher.checkpoint.streaming.ranges import sort_by_use, split_spans, taper
from launcher.checkpoint.streaming.staging import CacheStagingFile, StagingFile
from launcher.checkpoint.streaming.tracker import RangeTracker
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import CancelledWorkError, Progress
from server.layers.parameters import Span

if TYPE_CHECKING:
    from launcher.checkpoint.sources.remote import RemoteRepository

CONNECTIONS = 16  # a store gives each connection 50 to 100 MB/s
RANGE_BYTES = 16 << 20
_POLL_SECONDS = 0.01
_SYNC_SECONDS = 1.0


class RangeDownloader:
    """Fills staging files, which the ranks can open for as long as this object lives.

    Invariants:
    - Ranges start in the order of `plan.ranges`.
    - With `readers`, a range in memory is freed once every reader has released it. At most
      `window` bytes are held, unless the slowest reader needs more to make progress.
    """

    def __init__(
        self,
        repository: "RemoteRepository",
        names: Sequence[str],
        staging: dict[int, StagingFile],
        used: Sequence[tuple[int, Span]],
        *,
        readers: int,
        window: int,
    ) -> None:
        """`staging` and `used` refer to files by their index in `names`."""
        self._repository, self._names, self._window = repository, names, window
        self.staging = staging
        if repository.supports_ranges:
            spans = {file: repository.wanted_spans(names[file]) for file in staging}
            ranges = taper(sort_by_use(split_spans(spans, RANGE_BYTES), used), CONNECTIONS)
        else:
            ranges = [FileRange(file, 0, staging[file].size) for file in staging]
        self._memory_bytes = [
            0 if staging[part.file].is_cached else part.stop - part.start for part in ranges
        ]
        self._cumulative_bytes = list(accumulate(self._memory_bytes))
        if not any(self._memory_bytes):
            readers = 0  # the cache keeps every range, so there is nothing to release
        self._tracker_file = StagingFile(0)
        self._tracker = RangeTracker(self._tracker_file.descriptor, len(ranges), readers)
        paths = {file: staging[file].path for file in staging}
        self.plan = StreamPlan(paths, tuple(ranges), self._tracker_file.path, readers)
        self._in_memory: set[int] = set()
        self._in_flight: set[int] = set()
        self._freed_bytes = self._seen_waits = 0
        self._fetched_at = 0.0  # when the last range so far was complete
        self._polled_at = self._synced_at = host.now()
        self._stopped = threading.Event()

    def run(self, progress: Progress, on_data: Callable[[], None] = lambda: None) -> None:
        """Download every range, and then publish the files that go into a cache.

        The download threads call `on_data` whenever they have received bytes.
        """
        ranges = self.plan.ranges
        progress.total = progress.done + sum(part.stop - part.start for part in ranges)
        fetch, poll = partial(self._fetch, progress, on_data), partial(self._poll, progress)
        try:
            map_threads(fetch, range(len(ranges)), CONNECTIONS, progress, poll)
        finally:
            self._stopped.set()
        for file in self._cache_files():
            file.publish()
        if self._cache_files() and ranges:
            progress.cache_seconds += host.now() - self._fetched_at
        ctypes.CDLL(None).malloc_trim(0)  # otherwise each thread's arena keeps its buffers

    def discard(self) -> None:
        """Free the memory and descriptors at once, since a traceback can keep this object alive.

        A thread that `run` abandoned then fails, and its error is ignored.
        """
        self._stopped.set()
        for file in self.staging.values():
            file.free(0, file.size)
        self.staging.clear()
        del self._tracker, self._tracker_file

    def _fetch(self, progress: Progress, on_data: Callable[[], None], index: int) -> None:
        while not self._may_start(index):
            if self._stopped.wait(_POLL_SECONDS):
                raise CancelledWorkError
        self._in_flight.add(index)
        part = self.plan.ranges[index]
        offset = part.start
        for content in self._repository.read(self._names[part.file], part.start, part.stop):
            if self._stopped.is_set():
                raise CancelledWorkError
            began = host.now()
            offset += (written := self.staging[part.file].write(offset, content))
            if self.staging[part.file].is_cached:  # The other connections go on meanwhile.
                progress.cache_seconds += (host.now() - began) / len(self._in_flight)
            progress.advance(written)
            on_data()
        self._tracker.mark_downloaded(index)
        self._fetched_at = host.now()
        self._in_flight.remove(index)
        if self._memory_bytes[index] and self.plan.readers:
            self._in_memory.add(index)

    def _may_start(self, index: int) -> bool:
        fits = self._cumulative_bytes[index] - self._freed_bytes <= self._window
        # The first range never waits for a reader, because the readers may be waiting for it.
        return fits or not self.plan.readers or index < max(1, self._tracker.wanted)

    def _poll(self, progress: Progress) -> None:
        before, self._polled_at = self._polled_at, host.now()
        if not self._in_flight:  # waiting for the ranks is not a stalled download
            progress.note_movement()
            # Freeing memory can delay a poll by seconds, during which ranges went on arriving.
            progress.idle_seconds += max(0, self._polled_at - max(before, self._fetched_at))
        if (waits := self._tracker.waits) != self._seen_waits:
            self._seen_waits = waits
            progress.awaited_seconds = (progress.awaited_seconds or 0) + self._polled_at - before
        for index in filter(self._tracker.is_released_by_all, list(self._in_memory)):
            part = self.plan.ranges[index]
            self.staging[part.file].free(part.start, part.stop)
            self._in_memory.remove(index)
            self._freed_bytes += self._memory_bytes[index]
        if self._polled_at - self._synced_at > _SYNC_SECONDS:  # keeps the final sync short
            for file in self._cache_files():
                file.sync()
            self._synced_at = host.now()

    def _cache_files(self) -> list[CacheStagingFile]:
        return [file for file in self.staging.values() if isinstance(file, CacheStagingFile)]

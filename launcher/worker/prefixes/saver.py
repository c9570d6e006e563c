"""Decides on rank 0 which prefixes to save, and when.

A prefix that has been reused is saved even while requests run, in at most 1% of the loop's time.
Any other is saved when the rank is idle, the most recent first.
"""

import time
from dataclasses import dataclass, replace

from launcher.ipc.prefix_messages import EntryContent, FirstPage, WriteEntry, WriteMarker
from launcher.worker.prefixes.entries import (
    MAX_ENTRY_PAGES,
    PAGES,
    REUSED,
    STATE,
    EntryName,
    short_hash,
)
from launcher.worker.prefixes.first_pages import FirstPages
from launcher.worker.prefixes.index import StoreIndex
from launcher.worker.prefixes.storage import EntryStorage
from launcher.worker.prefixes.transfers import Transfers
from server.core.config import PAGE_SIZE
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence

MIN_PAGES = 4  # A shorter prefix takes less time to compute than to verify.
_ENTRY_BYTES = 16 << 20  # The loop copies one entry at a time, in a few milliseconds.
_MAX_UNWRITTEN_BYTES = 64 << 20
_MAX_BYTES_AT_CLOSE = 256 << 20
_REMEMBERED_PREFIXES = 256
_BUSY_SHARE = 0.01
_MARKER_SECONDS = 600.0  # A prefix that is reused all the time is marked again this often.


@dataclass
class _UsedPrefix:
    first_page: FirstPage
    hashes: list[bytes]  # `hashes[n]` is the hash of the first n pages
    is_reused: bool = False
    num_saved: int = 0  # the leading pages that are known to be saved, with their states


class Saver:
    def __init__(
        self,
        scheduler: Scheduler,
        storage: EntryStorage,
        index: StoreIndex,
        transfers: Transfers,
        first_pages: FirstPages,
    ) -> None:
        self._pool, self._states = scheduler.pool, scheduler.states
        self._storage, self._index = storage, index
        self._transfers, self._first_pages = transfers, first_pages
        layout = transfers.layout
        self._entry_pages = max(1, min(MAX_ENTRY_PAGES, _ENTRY_BYTES // layout.page_bytes))
        # A longer prefix would evict its own first pages.
        self._max_pages = (storage.max_rank_bytes // 2 - layout.state_bytes) // layout.page_bytes
        self._reused: dict[bytes, _UsedPrefix] = {}  # by the last hash, the most recent last
        self._recent: dict[bytes, _UsedPrefix] = {}
        self._not_before = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._reused or self._recent)

    def clear(self) -> None:
        self._reused.clear()
        self._recent.clear()

    def remember(self, sequence: Sequence, adapter_digest: bytes) -> None:
        """Note the pages of a sequence that has ended. They stay cached until they are evicted."""
        count = min(sequence.num_computed // PAGE_SIZE, self._max_pages)
        hashes = [sequence.prefix_hash(pages) for pages in range(max(count, 0) + 1)]
        prefix = _UsedPrefix(
            FirstPage(hashes[0], adapter_digest, sequence.tokens[:PAGE_SIZE]), hashes
        )
        num_reused = (sequence.cached_tokens or 0) // PAGE_SIZE
        _add(self._recent, prefix)
        _add(self._reused, replace(prefix, hashes=hashes[: num_reused + 1], is_reused=True))

    def poll(self, *, is_idle: bool) -> None:
        """Copy out at most one entry."""
        began = time.monotonic()
        if self._index.is_listing or self._storage.unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            return
        if is_idle:
            self._save_next(self._reused or self._recent, may_compute=True)
        elif self._reused and began > self._not_before:
            self._save_next(self._reused, may_compute=False)
            self._not_before = began + (time.monotonic() - began) / _BUSY_SHARE

    def save_before_close(self) -> None:
        """Copy out as much as host memory should hold, since the pools are about to be freed."""
        while self.has_work and self._storage.unwritten_bytes < _MAX_BYTES_AT_CLOSE:
            self._save_next(self._reused or self._recent, may_compute=False)

    def _save_next(self, queue: dict[bytes, _UsedPrefix], *, may_compute: bool) -> None:
        """Write the next entry of the queue's last prefix, or drop that prefix if it needs none."""
        if not queue:
            return
        prefix = next(reversed(queue.values()))
        if not self._storage.is_failing and (entry := self._next_entry(prefix)):
            name, content, sources = entry
            if (first_page := self._first_pages.find(prefix.first_page)) is not None:
                self._transfers.broadcast(WriteEntry(str(name), content, sources, first_page))
                self._index.add(name)
                return
            if may_compute and self._first_pages.compute(prefix.first_page):
                return
        queue.popitem()
        if prefix.is_reused:
            self._mark_reused(prefix)

    def _next_entry(self, prefix: _UsedPrefix) -> tuple[EntryName, EntryContent, list[int]] | None:
        """Find the first pages or state that the pools have, and the store lacks."""
        hashes, catalog, length = prefix.hashes, self._index.catalog, self._usable_length(prefix)
        for position in range(prefix.num_saved, length + 1):
            prefix.num_saved, parent = position, hashes[position]
            state_slot = self._states.lookup(parent) if self._states else None
            if state_slot is not None and short_hash(parent) not in catalog.states:
                name = EntryName(STATE, position, short_hash(parent))
                return name, EntryContent(prefix.first_page, parent, []), [state_slot]
            unsaved = hashes[position + 1 : min(position + self._entry_pages, length) + 1]
            if unsaved and short_hash(unsaved[0]) not in catalog.pages:
                if not (pages := self._pool.leading_pages(unsaved)):
                    return None
                short_hashes = tuple(map(short_hash, unsaved[: len(pages)]))
                name = EntryName(PAGES, position, short_hash(parent), short_hashes)
                tokens = list(map(self._pool.tokens_of, pages))
                return name, EntryContent(prefix.first_page, parent, tokens), pages
        return None

    def _usable_length(self, prefix: _UsedPrefix) -> int:
        """Count a prefix's pages. With recurrent layers, count only up to the last state."""
        length = len(prefix.hashes) - 1
        while self._states and length and self._states.lookup(prefix.hashes[length]) is None:
            length -= 1
        return length

    def _mark_reused(self, prefix: _UsedPrefix) -> None:
        catalog = self._index.catalog
        name = EntryName(REUSED, len(prefix.hashes) - 1, short_hash(prefix.hashes[-1]))
        is_due = time.time() > catalog.modified.get(name, 0) + _MARKER_SECONDS
        if is_due and name.parent in catalog.pages:
            self._transfers.broadcast(WriteMarker(str(name)))
            self._index.add(name)


def _add(queue: dict[bytes, _UsedPrefix], prefix: _UsedPrefix) -> None:
    if len(prefix.hashes) > MIN_PAGES:
        key = prefix.hashes[-1]
        queue[key] = queue.pop(key, prefix)  # A prefix that is queued already keeps its progress.
        if len(queue) > _REMEMBERED_PREFIXES:
            del queue[next(iter(queue))]

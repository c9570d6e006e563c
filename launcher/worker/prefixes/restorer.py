"""Decides on rank 0 which saved prefixes to restore, and holds the requests that wait for one.

A request is held only if reading is expected to be quicker than computing, and it waits for the
store no longer than computing would take. The most valuable prefixes are also preloaded, while the
rank is idle.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import islice

from launcher.worker.prefixes.catalog import Parts
from launcher.worker.prefixes.entries import short_hash
from launcher.worker.prefixes.fetch import Fetch
from launcher.worker.prefixes.first_pages import FirstPages
from launcher.worker.prefixes.index import StoreIndex
from launcher.worker.prefixes.storage import READERS, EntryStorage
from launcher.worker.prefixes.transfers import Transfers
from server.core.config import PAGE_SIZE
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence

_MIN_GAIN_PAGES = 2
_PRELOADED_PREFIXES = 8
_MIN_PATIENCE_SECONDS = 0.25  # Even a fast store's first answer needs a connection.
_NEGLIGIBLE_SECONDS = 0.02
_RELISTING_SHARE = 0.1  # A request waits this share of its compute time for a newer listing.


@dataclass
class _HeldRequest:
    sequence: Sequence
    listing_deadline: float
    patience: float  # the seconds that it may still wait for the store


class Restorer:
    """Invariant: a fetch is for the first held request, or, if none is held, for a preload."""

    def __init__(
        self,
        scheduler: Scheduler,
        storage: EntryStorage,
        index: StoreIndex,
        transfers: Transfers,
        first_pages: FirstPages,
        page_seconds: float,
    ) -> None:
        """`page_seconds` is roughly how long one page takes to compute."""
        self.held: dict[int, _HeldRequest] = {}  # by id, the oldest first
        self.restored_pages = 0
        self._scheduler, self._storage, self._index = scheduler, storage, index
        self._transfers, self._first_pages = transfers, first_pages
        self._page_seconds = page_seconds
        self._fetch: Fetch | None = None
        self._preloads: deque[Parts] = deque()
        self._stalled_at: float | None = None  # the time of the last poll, if it had to wait

    @property
    def is_fetching(self) -> bool:
        return self._fetch is not None or bool(self.held)

    @property
    def is_preloading(self) -> bool:
        return bool(self._preloads)

    def submit(self, sequence: Sequence) -> None:
        """Pass a sequence to the scheduler, now or once its prefix has been restored."""
        if not self.held:
            self._end_fetch()  # A preload gives way, and starts again later.
        missing = sequence.max_cached_tokens // PAGE_SIZE - self._usable_pages(sequence)
        if missing >= _MIN_GAIN_PAGES:
            self._index.refresh_if_stale()
            seconds = missing * self._page_seconds
            patience = wait = max(seconds, _MIN_PATIENCE_SECONDS)
            if self._index.has_listed:
                wait = _RELISTING_SHARE * seconds + _NEGLIGIBLE_SECONDS
            now, listing_deadline = time.monotonic(), self._index.listing_began + wait
            if (self._index.is_listing and now < listing_deadline) or self._plan(sequence):
                request = _HeldRequest(sequence, listing_deadline, patience)
                self.held[sequence.request.id] = request
                return
        self._scheduler.enqueue(sequence)

    def abort(self, id: int) -> Sequence | None:
        if id == next(iter(self.held), None):
            self._end_fetch()
            self._stalled_at = None
        return self.held.pop(id).sequence if id in self.held else None

    def stop(self) -> None:
        """Restore nothing more, and let the held requests run."""
        self.stop_preloading()
        for id in list(self.held):
            self._release(id)

    def plan_preload(self) -> None:
        """Choose the most valuable prefixes that fit in half of the KV pool."""
        chosen: Parts = {}
        needs_state = self._scheduler.states is not None
        prefixes = self._index.catalog.most_valuable(needs_state=needs_state)
        for parts in islice(prefixes, _PRELOADED_PREFIXES):
            new = {name: count for name, count in parts.items() if count > chosen.get(name, -1)}
            if new and sum((chosen | new).values()) <= self._scheduler.pool.size // 2:
                chosen |= new
                self._preloads.append(new)

    def stop_preloading(self) -> None:
        self._preloads.clear()
        if not self.held:
            self._end_fetch()

    def poll(self, *, is_idle: bool) -> None:
        self._fetch_for_requests()
        if self._preloads and is_idle and not self.held and not self._scheduler.has_work:
            self._preload_next()

    def _fetch_for_requests(self) -> None:
        while self.held:
            id, request = next(iter(self.held.items()))
            if self._fetch is None:
                if self._index.is_listing and time.monotonic() < request.listing_deadline:
                    self._count_stall()
                    return
                self._stalled_at = None
                if parts := self._plan(request.sequence):
                    self._start_fetch(parts, self._cached_pages(request.sequence))
            if self._fetch is not None and not self._advance(self._fetch, request.sequence):
                return
            self._release(id)

    def _advance(self, fetch: Fetch, sequence: Sequence) -> bool:
        """Advance the first held request's fetch. Return True if that fetch is over."""
        restored_before = fetch.restored_pages
        if fetch.advance():
            return True
        if fetch.restored_pages > restored_before or not fetch.is_waiting_for_store:
            self._stalled_at = None
        if fetch.is_waiting_for_store:
            self._count_stall()
        else:
            self._release_other_adapters(sequence)
        return False

    def _count_stall(self) -> None:
        """Charge the held requests for waiting on the store, and release those out of patience.

        Only the time between two polls with no progress counts. Other requests' steps may take
        seconds, and a read that ends during a step has delayed nobody.
        """
        now = time.monotonic()
        seconds = 0 if self._stalled_at is None else now - self._stalled_at
        self._stalled_at = now
        for id, request in list(self.held.items()):
            request.patience -= seconds
            if request.patience < 0:
                self._release(id)
                # A read that hangs is never measured, and later requests should not wait for it.
                self._storage.read_seconds = max(self._storage.read_seconds, _MIN_PATIENCE_SECONDS)

    def _release_other_adapters(self, first: Sequence) -> None:
        """Let requests pass a fetch whose first page must wait for an adapter slot."""
        if self._scheduler.lacks_adapter_slot(adapter := first.request.adapter):
            for id, request in list(self.held.items()):
                if request.sequence.request.adapter != adapter:
                    self._release(id)

    def _release(self, id: int) -> None:
        if sequence := self.abort(id):
            self._scheduler.enqueue(sequence)

    def _preload_next(self) -> None:
        """Advance a preload. It evicts nothing that this process has computed or fetched."""
        if self._fetch is None and sum(self._preloads[0].values()) < self._scheduler.pool.num_free:
            self._start_fetch(self._preloads[0], [])
        if self._fetch is None or self._fetch.advance():
            self._end_fetch()
            self._preloads.popleft()

    def _start_fetch(self, parts: Parts, cached_pages: list[int]) -> None:
        collaborators = self._scheduler, self._index, self._transfers, self._first_pages
        self._fetch = Fetch(parts, cached_pages, *collaborators)

    def _end_fetch(self) -> None:
        if self._fetch is not None:
            self._fetch.close()
            self.restored_pages += self._fetch.restored_pages
            self._fetch = None

    def _plan(self, sequence: Sequence) -> Parts:
        """List the entries that extend the sequence's cached prefix, if they are worth the wait."""
        pool, states, catalog = self._scheduler.pool, self._scheduler.states, self._index.catalog
        unrestored: list[tuple[int, bytes]] = []
        end = len(self._cached_pages(sequence))
        while end < sequence.max_cached_tokens // PAGE_SIZE:
            if pool.lookup(digest := sequence.prefix_hash(end + 1)) is None:
                if short_hash(digest) not in catalog.pages:
                    break
                unrestored.append((end, short_hash(digest)))
            end += 1
        sequence.num_saved_pages, state = end, None
        while states and end and states.lookup(digest := sequence.prefix_hash(end)) is None:
            if state := catalog.states.get(short_hash(digest)):
                break
            end -= 1
        parts = {
            catalog.pages[page]: catalog.pages[page].pages.index(page) + 1
            for position, page in unrestored
            if position < end
        } | ({state: 0} if state else {})
        gain = end - self._usable_pages(sequence)
        reading = self._storage.read_seconds * -(-len(parts) // READERS)
        is_quicker = reading < gain * self._page_seconds + _NEGLIGIBLE_SECONDS
        return parts if gain >= _MIN_GAIN_PAGES and is_quicker else {}

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        count = sequence.max_cached_tokens // PAGE_SIZE
        return self._scheduler.pool.leading_pages(map(sequence.prefix_hash, range(1, count + 1)))

    def _usable_pages(self, sequence: Sequence) -> int:
        """Count the pages that the sequence would not have to compute if it started now."""
        count, states = len(self._cached_pages(sequence)), self._scheduler.states
        return states.pages_up_to_last_state(sequence, count) if states else count

"""Restores the entries of one prefix, in order. The `Restorer` on rank 0 runs one at a time."""

from collections import deque
from itertools import accumulate, islice

from launcher.ipc.prefix_messages import DropReads, EntryContent, InstallEntry, ReadEntry
from launcher.worker.prefixes.catalog import Parts
from launcher.worker.prefixes.entries import EntryName
from launcher.worker.prefixes.first_pages import FirstPages
from launcher.worker.prefixes.index import StoreIndex
from launcher.worker.prefixes.storage import READERS
from launcher.worker.prefixes.transfers import Outcome, Transfers
from server.engine.pages import page_hash
from server.engine.scheduler import Scheduler


class Fetch:
    """References the prefix's pages until `close`, so that its later pages evict none of them."""

    def __init__(
        self,
        parts: Parts,
        cached_pages: list[int],
        scheduler: Scheduler,
        index: StoreIndex,
        transfers: Transfers,
        first_pages: FirstPages,
    ) -> None:
        self.restored_pages = 0
        self.is_waiting_for_store = True
        self._parts = deque(parts.items())
        self._pool, self._states = scheduler.pool, scheduler.states
        self._index, self._transfers, self._first_pages = index, transfers, first_pages
        self._pages = self._pool.acquire(cached_pages, 0) or []

    def advance(self) -> bool:
        """Install the entries that have arrived. Return True if the fetch is over."""
        while self._parts:
            for name, _ in islice(self._parts, READERS):
                if str(name) not in self._transfers.reads:
                    self._transfers.broadcast(ReadEntry(str(name)))
            name, count = self._parts[0]
            read = self._transfers.reads[str(name)]
            self.is_waiting_for_store = not read.done()
            if self.is_waiting_for_store:
                return False
            outcome: Outcome | None = Outcome.FAILED
            if not read.exception():
                content = read.result().content
                if (first_page := self._first_pages.find(content.first_page)) is None:
                    return not self._first_pages.compute(content.first_page)
                outcome = self._install(name, count, content, first_page)
            if outcome is not Outcome.INSTALLED:
                return self._stop_at(outcome)
            self._parts.popleft()
        return True

    def close(self) -> None:
        self._transfers.broadcast(DropReads())
        self._pool.release(self._pages)

    def _stop_at(self, outcome: Outcome | None) -> bool:
        if outcome is Outcome.FAILED:  # The later entries are suspect too, so all are saved again.
            for name, _ in self._parts:
                self._index.catalog.remove(name)
        self.is_waiting_for_store = outcome is Outcome.STILL_READING
        return not self.is_waiting_for_store

    def _install(
        self, name: EntryName, count: int, content: EntryContent, first_page: int
    ) -> Outcome | None:
        """Return None if the pools have no room."""
        if not name.pages:
            return self._install_state(name, content, first_page)
        pool, tokens = self._pool, content.tokens[:count]
        hashes = list(accumulate(tokens, page_hash, initial=content.parent))
        found = [pool.lookup(digest) for digest in hashes[1:]]
        missing = [number for number, page in enumerate(found) if page is None]
        shared = [first_page, *(page for page in found if page is not None)]
        if (pages := pool.acquire(shared, len(missing))) is None:
            return None
        targets = dict(zip(missing, pages[len(shared) :], strict=True))
        outcome = self._transfers.broadcast(InstallEntry(str(name), targets, first_page))
        if outcome is not Outcome.INSTALLED:
            pool.release(pages)
            return outcome
        for number, page in targets.items():
            pool.add_to_cache(page, hashes[number], tokens[number])
        self._pages += pages
        self.restored_pages += len(targets)
        return outcome

    def _install_state(
        self, name: EntryName, content: EntryContent, first_page: int
    ) -> Outcome | None:
        states = self._states
        if states is None or (state_slot := states.acquire()) is None:
            return None
        outcome = self._transfers.broadcast(InstallEntry(str(name), {0: state_slot}, first_page))
        if outcome is Outcome.INSTALLED:
            states.add_restored(content.parent, state_slot)
        states.release_slot(state_slot)
        return outcome

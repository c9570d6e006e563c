"""Rank 0's view of what the store holds: the last listing, and what has been written since."""

import time
from concurrent.futures import Future

from launcher.worker.prefixes.catalog import Catalog
from launcher.worker.prefixes.entries import EntryName
from launcher.worker.prefixes.storage import EntryStorage

_FRESH_SECONDS = 10.0


class StoreIndex:
    def __init__(self, storage: EntryStorage, folder: str) -> None:
        self.catalog = Catalog()
        self.has_listed = False
        self.listing_began = float("-inf")
        self._storage, self._folder = storage, folder
        self._listing: Future[Catalog] | None = None
        self._unlisted: list[EntryName] = []  # written after the listing in progress was queued

    @property
    def is_listing(self) -> bool:
        return self._listing is not None

    def refresh_if_stale(self) -> None:
        """Start a listing, to learn what other replicas have saved and evicted."""
        if not self.is_listing and (now := time.monotonic()) > self.listing_began + _FRESH_SECONDS:
            self._listing, self.listing_began = self._storage.catalog(self._folder), now

    def poll(self) -> None:
        if self._listing is not None and self._listing.done():
            self.catalog = Catalog() if self._listing.exception() else self._listing.result()
            self._listing, self.has_listed = None, True
            while self._unlisted:
                self.add(self._unlisted.pop())

    def add(self, name: EntryName) -> None:
        self.catalog.add(name, time.time())
        if self.is_listing:
            self._unlisted.append(name)

    def clear(self) -> None:
        self.catalog, self.has_listed, self._listing, self._unlisted = Catalog(), True, None, []

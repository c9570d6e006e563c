"""A model under a prefix in a bucket, as it was when it was listed."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from obstore import Bytes

from launcher.checkpoint.feed.spool import Spool
from launcher.checkpoint.sources.bucket.cache import ObjectCache
from launcher.checkpoint.sources.bucket.errors import StoreError, replaced
from launcher.checkpoint.sources.bucket.store import Listing, Store, StoredObject
from launcher.checkpoint.sources.remote import RemoteRepository
from launcher.tasks.progress import Progress
from server.errors import LaunchError

logger = logging.getLogger(__name__)


class BucketRepository(RemoteRepository):
    def __init__(
        self, url: str, download_dir: str | None, cache_bytes: int, *, must_cache: bool
    ) -> None:
        """Asks the store for the listing. Only if that is out of reach does the cache's serve."""
        super().__init__(url := url.rstrip("/"), must_cache=must_cache)
        self._store = Store(url)
        self._cache = ObjectCache(download_dir, url, cache_bytes) if download_dir else None
        try:
            self._listings = {"": self._store.list()}
        except StoreError as error:
            self._listings = self._cache.listings() if self._cache else {}
            if must_cache or not (error.is_transient and self._listings):
                raise
            logger.warning("Using the cached copy, which may be out of date. %s", error)
        if not self.names():
            raise LaunchError(self._why_empty())

    def names(self) -> list[str]:
        return sorted([*self._listings[""].objects, *self._listings[""].folders])

    def names_in(self, folder: str) -> list[str]:
        return list(self._listing(folder).objects)

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.names_in("") if re.fullmatch(pattern, name)]

    def has(self, name: str) -> bool:
        return name in self._listing(os.path.dirname(name)).objects

    def size(self, name: str) -> int:
        return self._listed(name).size

    def read(self, name: str, start: int, stop: int) -> Iterator[Bytes]:
        yield self._store.read(name, self._listed(name), start, stop)

    def first_bytes(self, name: str, length: int) -> bytes:
        """Headers and small files are cached too, so that the next start needs only the listing."""
        if not (self._cache and self._listed(name).etag):
            return super().first_bytes(name, length)
        entry = self._cache.entry(name, self._listed(name), [(0, length)])
        with suppress(OSError):
            if self._cache.use(entry, length):
                return entry.read_bytes()
        content = super().first_bytes(name, length)
        try:
            self._cache.save(entry, content)
        except OSError as error:
            if self._must_cache:
                raise LaunchError(self.why_unsaved(error)) from error
        return content

    def cached_path(self, name: str) -> Path | None:
        if self._cache is None or not self.has(name):
            return None
        listed = self._listed(name)
        entries = (
            self._cache.entry(name, listed, s) for s in ([(0, listed.size)], self.spans(name))
        )
        return next((entry for entry in entries if self._cache.use(entry, listed.size)), None)

    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> Spool | None:
        if self._cache is None:
            return None
        if not (listed := self._listed(name)).etag:
            raise OSError(0, "the store gives no ETag")
        entry = self._cache.entry(name, listed, self.spans(name))
        return self._cache.reserve(entry, listed.size, progress, stack)

    def why_unsaved(self, error: OSError) -> str:
        place = self._cache.root if self._cache else "memory"
        return (
            f"{self.folder} cannot be saved in {place}: {error.strerror or error}. "
            "Give --download-dir a writable folder with room for it."
        )

    def check_unchanged(self, names: Sequence[str]) -> None:
        now = {folder: self._store.list(folder) for folder in set(map(os.path.dirname, names))}
        for name in names:
            if now[os.path.dirname(name)].objects.get(name) != self._listed(name):
                raise replaced(str(self.folder / name))

    def discard(self, path: Path) -> bool:
        if not (self._cache and path.is_relative_to(self._cache.root)):
            return False
        with suppress(OSError):
            path.unlink()
        return not path.exists()

    def make_current(self, *, replace: bool, required: bool) -> None:
        try:
            if self._cache and replace:
                self._cache.save_listings(self._listings)
        except OSError as error:
            if self._must_cache:
                raise LaunchError(self.why_unsaved(error)) from error

    def _listed(self, name: str) -> StoredObject:
        return self._listing(os.path.dirname(name)).objects[name]

    def _listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            if f"{folder.partition('/')[0]}/" not in self._listings[""].folders:
                return Listing({}, [])
            self._listings[folder] = self._store.list(folder)
        return self._listings[folder]

    def _why_empty(self) -> str:
        import difflib

        parent, _, last = (url := self._store.url).rpartition("/")
        with suppress(LaunchError):  # the credentials may reach only the prefix itself
            beside = Store(parent).list() if url.count("/") > 2 else Listing({}, [])
            if last in beside.objects:
                return f"{url} is a file. Give the model's prefix, such as {parent}."
            if near := difflib.get_close_matches(f"{last}/", beside.folders, n=1):
                return f"There is nothing under {url}. Did you mean {parent}/{near[0][:-1]}?"
        return f"There is nothing under {url}. Give the prefix that holds the model's config.json."

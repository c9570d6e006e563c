"""A model under a prefix in a bucket. `locate` imports this for s3://, gs:// and az:// paths."""

import difflib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from obstore import Bytes

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.bucket.cache import ObjectCache
from launcher.checkpoint.sources.bucket.errors import OddNameError, StoreError, replaced_error
from launcher.checkpoint.sources.bucket.probing import find_objects, list_folder
from launcher.checkpoint.sources.bucket.store import Listing, Store, StoredObject
from launcher.checkpoint.sources.remote import RemoteRepository
from launcher.checkpoint.sources.small_files import select_small_files
from launcher.checkpoint.streaming.staging import StagingFile
from launcher.tasks.progress import Progress
from server.errors import LaunchError

logger = logging.getLogger(__name__)


def open_remote(
    name: str, options: CheckpointOptions, revision: str | None, small_files: str
) -> RemoteRepository:
    url, cache = name.rstrip("/"), None
    if options.download_dir and options.object_cache_bytes:
        cache = ObjectCache(options.download_dir, url, options.object_cache_bytes)
    elif options.download_only:
        raise LaunchError(
            f"--download-only needs a --download-dir to keep {name} in, "
            "and an --object-cache-gb above 0."
        )
    if revision:
        logger.warning("--revision has no effect: %s is in a bucket", name)
    repository = BucketRepository(
        url, cache, must_cache=options.download_only, refresh=options.refresh
    )
    repository.preload_small_files(select_small_files(repository.names_in(""), small_files))
    return repository


class BucketRepository(RemoteRepository):
    def __init__(
        self, url: str, cache: ObjectCache | None, *, must_cache: bool, refresh: bool
    ) -> None:
        """List the prefix. Without `refresh`, use the cached listing if the store is down."""
        super().__init__(url, cache.root if cache else None, must_cache=must_cache)
        self._store, self._cache = Store(url), cache
        self._reachable_store: Store | None = self._store
        fallback = cache.listings() if cache and not refresh else {}
        try:
            self._listings = {"": list_folder(self._store, is_patient=not fallback)}  # by subfolder
        except StoreError as error:
            if not (error.is_transient and fallback):
                raise
            self._listings, self._reachable_store = fallback, None
            logger.warning("Using the cached copy, which may be out of date. %s", error)
        if not self.names():
            raise LaunchError(_why_empty(url))

    def names(self) -> list[str]:
        return sorted([*self._listings[""].objects, *self._listings[""].folders])

    def names_in(self, subfolder: str) -> list[str]:
        return list(self._objects_in(subfolder))

    def has(self, name: str) -> bool:
        return name in self._objects_in(os.path.dirname(name))

    def size(self, name: str) -> int:
        return self._object(name).size

    def version(self, name: str) -> object:
        return self.size(name), self._object(name).etag or self._store.url

    def read(self, name: str, start: int, stop: int) -> Iterator[Bytes]:
        yield self._store.read(name, self._object(name), start, stop)

    def cached_path(self, name: str) -> Path | None:
        if self._cache is None:
            return None
        listed = self._object(name)
        for spans in ([(0, listed.size)], self.wanted_spans(name)):
            entry = self._cache.entry(name, listed, spans, listed.size)
            if self._cache.lookup(entry, self._reachable_store):
                return entry.path
        return None

    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> StagingFile | None:
        if self._cache is None:
            return None
        if not (listed := self._object(name)).etag:
            raise OSError(0, "the store gives no ETag")
        entry = self._cache.entry(name, listed, self.wanted_spans(name), listed.size)
        return self._cache.reserve(entry, self._reachable_store, progress, stack)

    def check_unchanged(self, names: Sequence[str]) -> None:
        now: dict[str, StoredObject] = {}
        try:
            for folder in set(map(os.path.dirname, names)):
                now |= self._store.list(folder).objects
        except OddNameError:
            now = find_objects(self._store, names)
        for name in names:
            if not self._object(name).is_same(now.get(name)):
                raise replaced_error(str(self.folder / name))

    def make_current(self, *, replace: bool) -> None:
        if self._cache and replace:
            with self._writing_to_cache():
                self._cache.save_listings(self._listings)

    def _download_head(self, name: str, length: int) -> bytes:
        """Cache headers and small files too, so that the next start needs only the listing."""
        if not (self._cache and self._object(name).etag):
            return super()._download_head(name, length)
        entry = self._cache.entry(name, self._object(name), [(0, length)], length)
        with suppress(OSError):
            if self._cache.lookup(entry, self._reachable_store):
                return entry.path.read_bytes()
        content = super()._download_head(name, length)
        with self._writing_to_cache():
            self._cache.save(entry, content)
        return content

    @contextmanager
    def _writing_to_cache(self) -> Iterator[None]:
        """Ignore a failed write, unless filling the cache is the purpose of the command."""
        try:
            yield
        except OSError as error:
            if self._must_cache:
                raise LaunchError(self.explain_cache_error(error)) from error

    def _object(self, name: str) -> StoredObject:
        return self._objects_in(os.path.dirname(name))[name]

    def _objects_in(self, subfolder: str) -> dict[str, StoredObject]:
        if subfolder not in self._listings:
            if f"{subfolder.partition('/')[0]}/" not in self._listings[""].folders:
                return {}
            self._listings[subfolder] = list_folder(self._store, subfolder, is_patient=True)
        return self._listings[subfolder].objects


def _why_empty(url: str) -> str:
    parent, _, last = url.rpartition("/")
    with suppress(LaunchError):  # the credentials may cover only the prefix itself
        siblings = Store(parent).list() if url.count("/") > 2 else Listing({}, [])
        if last in siblings.objects:
            return f"{url} is a file. Give the model's prefix, such as {parent}."
        if nearest := difflib.get_close_matches(f"{last}/", siblings.folders, n=1):
            return f"There is nothing under {url}. Did you mean {parent}/{nearest[0][:-1]}?"
    return f"There is nothing under {url}. Give the prefix that holds the model's config.json."

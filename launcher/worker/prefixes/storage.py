"""Reads, writes, lists and trims one rank's saved prefixes, on threads of its own."""

import posixpath
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from launcher.checkpoint.snapshot import digest_of
from launcher.ipc.prefix_messages import EntryContent, PrefixStoreConfig
from launcher.worker.prefixes import entries
from launcher.worker.prefixes.catalog import Catalog, StoredFile, choose_victims
from launcher.worker.prefixes.folder import FolderStore, PrefixStore
from server.core.config import PAGE_SIZE

T = TypeVar("T")

READERS = 4
_BUCKET_STORE = "launcher.worker.prefixes.bucket:BucketStore"  # Its client is slow to import.
_TRIM_TO = 0.9  # Evict down to this share of the limit, so that few writes list the store.
_RELIST_SECONDS = 30.0  # Other writers fill the store too.
_PAUSE_AFTER_FAILURE_SECONDS = 10.0


class EntryInMemory(NamedTuple):
    content: EntryContent
    blocks: list[memoryview]


class EntryStorage:
    """No method blocks. One thread does every write, listing and deletion, in the order asked for.

    A failure is counted and described here, and is otherwise seen only in the task's future.
    """

    def __init__(self, config: PrefixStoreConfig, tp_size: int) -> None:
        self._max_bytes, self.max_rank_bytes = config.max_bytes, config.max_bytes // tp_size
        self.stored_bytes = 0  # by the last listing, and this server's writes since then
        self.written_tokens = self.errors = 0
        self.last_error = ""
        self.read_seconds = 0.0  # the recent mean time to read one entry
        self._location = f"{config.location.rstrip('/')}/{entries.FORMAT}"
        self._model_folder, self._tp_size = digest_of(config.model_name), tp_size
        self._readers, self._writer = ThreadPoolExecutor(READERS), ThreadPoolExecutor(1)
        self._writes: dict[Future[None], int] = {}  # with their sizes
        self._listed_at = self._write_failed_at = float("-inf")
        self._erasures_wanted = self._erasures_done = 0

    def folder_for(self, key: str) -> str:
        return f"{self._model_folder}/{key}"

    @property
    def unwritten_bytes(self) -> int:
        self._writes = {write: size for write, size in self._writes.items() if not write.done()}
        return sum(self._writes.values())

    @property
    def is_failing(self) -> bool:
        return time.monotonic() < self._write_failed_at + _PAUSE_AFTER_FAILURE_SECONDS

    def note_error(self, message: str) -> None:
        self.errors, self.last_error = self.errors + 1, message

    def read(self, path: str, sizes: list[int], memory: memoryview) -> Future[EntryInMemory]:
        return self._readers.submit(self._attempt, self._read, path, sizes, memory)

    def write(self, path: str, entry: EntryInMemory | None) -> None:
        """Write an entry, or an empty marker."""
        size = sum(map(len, entry.blocks)) if entry else 0
        self._writes[self._writer.submit(self._attempt, self._write, path, entry)] = size

    def catalog(self, folder: str) -> Future[Catalog]:
        return self._writer.submit(self._attempt, self._catalog, folder)

    def erase(self) -> Future[Any]:
        """Delete the model's entries. Until that has succeeded, every listing tries it again."""
        self._erasures_wanted += 1
        return self._writer.submit(self._attempt, self._list_files)

    def after_writes(self, function: Callable[[], None]) -> None:
        self._writer.submit(function)

    # The methods below run on the threads.

    @cached_property
    def _store(self) -> PrefixStore:
        store_class = resolve_name(_BUCKET_STORE) if "://" in self._location else FolderStore
        store: PrefixStore = store_class(self._location)
        return store

    def _attempt(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and function == self._read:
                raise  # Another replica has evicted the entry, which is an ordinary miss.
            cause = error.strerror if isinstance(error, OSError) else None
            self.note_error(f"{self._location}: {cause}." if cause else str(error))
            raise

    def _read(self, path: str, sizes: list[int], memory: memoryview) -> EntryInMemory:
        began = time.monotonic()
        try:
            file = memory[: self._store.read_into(path, memory)]
            return EntryInMemory(*entries.decode(path, file, sizes))
        except entries.DamagedEntryError as error:
            self._writer.submit(self._store.delete, [path])
            message = f"An entry in {self._location} was dropped, because {error}."
            raise entries.DamagedEntryError(message) from None
        finally:
            self.read_seconds += (time.monotonic() - began - self.read_seconds) / READERS

    def _write(self, path: str, entry: EntryInMemory | None) -> None:
        if self.is_failing:
            return
        parts: list[bytes | memoryview] = (
            [*entry.blocks, entries.encode_trailer(path, *entry)] if entry else []
        )
        size = sum(map(len, parts)) * self._tp_size  # The other ranks write their shards too.
        try:
            self._make_room(size)
            self._store.write(path, parts)
        except Exception:
            self._write_failed_at = time.monotonic()
            raise
        self.stored_bytes += size
        self.written_tokens += PAGE_SIZE * len(entry.content.tokens) if entry else 0

    def _make_room(self, size: int) -> None:
        is_stale = time.monotonic() > self._listed_at + _RELIST_SECONDS
        if is_stale or self.stored_bytes + size > self._max_bytes:
            self._list_files(size)

    def _catalog(self, folder: str) -> Catalog:
        self.read_seconds /= 2  # A store that was too slow to wait for gets another try.
        files = self._list_files()
        return Catalog(file for file in files if posixpath.dirname(file.path) == folder)

    def _list_files(self, room: int | None = None) -> list[StoredFile]:
        """List the store. First do any erasure, and make room for `room` more bytes."""
        wanted, files, victims = self._erasures_wanted, [*self._store.files()], set[str]()
        if wanted > self._erasures_done:
            victims = {file.path for file in files if file.path.startswith(self._model_folder)}
        elif room is not None:
            fits = sum(file.size for file in files) + room <= self._max_bytes
            limit = self._max_bytes if fits else int(_TRIM_TO * self._max_bytes)
            victims = set(choose_victims(files, limit - room, time.time()))
        if victims:
            self._store.delete(sorted(victims))
        files = [file for file in files if file.path not in victims]
        self._erasures_done, self._listed_at = wanted, time.monotonic()
        self.stored_bytes = sum(file.size for file in files)
        return files

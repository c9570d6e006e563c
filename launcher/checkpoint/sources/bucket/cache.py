"""A size-limited disk cache of bucket objects, which concurrent launchers can share.

    objects-v1/<hash of the prefix's URL>/listing.json
    objects-v1/<hash of the prefix's URL>/<hash of the name, ETag, size and spans>.object
    objects-v1/<hash of the prefix's URL>/<the same hash>.crc-v1

An entry holds its spans at their original offsets. It is renamed into place when complete, and is
never written again. Its access time records its last use. The file beside it is its `integrity`
record, which an entry may lack.
"""

import errno
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from launcher.checkpoint.sources import integrity
from launcher.checkpoint.sources.bucket.entry import Entry
from launcher.checkpoint.sources.bucket.store import Listing, Store, StoredObject
from launcher.checkpoint.sources.cache_files import file_lock, write_atomically
from launcher.checkpoint.streaming.staging import CacheStagingFile, FileProgress, bytes_written
from launcher.host import format_bytes
from launcher.tasks.progress import Progress
from server.layers.parameters import Span

FOLDER = "objects-v1"
# A start opens its entries some time after it finds them, so recently used ones are not evicted.
GRACE_SECONDS = 300.0


class ObjectCache:
    """One prefix's part of the cache. `lookup` finds no entry that has failed its check."""

    def __init__(self, download_dir: str, url: str, limit: int) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(download_dir)), FOLDER)
        self._folder, self._limit = self.root / _digest(url), limit
        self._saving = threading.Lock()  # so that our threads do not poll the file lock
        self._is_intact: dict[tuple[Path, int, int], bool] = {}  # by path, inode and write time

    def entry(self, name: str, listed: StoredObject, spans: Sequence[Span], size: int) -> Entry:
        return Entry(
            self._folder / f"{_digest(name, listed, spans)}.object", name, listed, spans, size
        )

    def lookup(self, entry: Entry, store: Store | None) -> bool:
        """Return whether an entry is cached and intact, and record the use.

        `store` is None if it is unreachable.
        """
        try:
            status = entry.path.stat()
            version = entry.path, status.st_ino, status.st_mtime_ns
            if version not in self._is_intact:
                self._is_intact[version] = status.st_size == entry.size and entry.check(store)
        except OSError:
            return False
        with suppress(OSError):  # the entry may be read-only, or another user's
            if self._is_intact[version]:
                os.utime(entry.path, ns=(time.time_ns(), status.st_mtime_ns))
            elif store and entry.path.stat().st_ino == status.st_ino:
                entry.path.unlink()
        return self._is_intact[version]

    def listings(self) -> dict[str, Listing]:
        """Return the listings that the last successful start saved."""
        with suppress(OSError, msgspec.DecodeError):
            content = (self._folder / "listing.json").read_bytes()
            return msgspec.json.decode(content, type=dict[str, Listing])
        return {}

    def save_listings(self, listings: dict[str, Listing]) -> None:
        if listings != self.listings():
            write_atomically(self._folder / "listing.json", msgspec.json.encode(listings))

    def save(self, entry: Entry, content: bytes) -> None:
        with self._saving, file_lock(self.root / "room.lock", lambda: None):
            self._make_room(len(content))
            integrity.save_record(entry.record_path, integrity.make_record(entry.spans, [content]))
            write_atomically(entry.path, content)

    def reserve(
        self, entry: Entry, store: Store | None, progress: Progress, stack: ExitStack
    ) -> CacheStagingFile | None:
        """Create an entry's partial file. Return None if another launcher has cached it first."""
        partial = entry.partial_path
        on_poll = FileProgress(progress, self._folder, partial.name).follow_other_download
        with ExitStack() as cleanup:
            cleanup.enter_context(file_lock(partial.with_suffix(".lock"), on_poll))
            if self.lookup(entry, store):
                return None
            partial.unlink(missing_ok=True)  # left by a killed launcher
            cleanup.callback(partial.unlink, missing_ok=True)
            with file_lock(self.root / "room.lock", progress.advance):
                self._make_room(entry.size)
                staging = CacheStagingFile(entry.size, partial, entry.publish)
            stack.enter_context(cleanup.pop_all())
            return staging

    def _make_room(self, needed: int) -> None:
        """Evict the least recently used entries, but only if that frees enough space."""
        from filelock import FileLock, Timeout

        reserved = 0  # the final size of the downloads in progress
        for partial in self.root.glob("*/*.partial"):
            try:
                with FileLock(partial.with_suffix(".lock"), timeout=0, mode=0o666):
                    partial.unlink(missing_ok=True)
            except Timeout:
                with suppress(OSError):  # it has just been published
                    reserved += partial.stat().st_size
        entries = sorted(
            (path.stat().st_atime, bytes_written(path), path)
            for path in self.root.glob("*/*.object")
        )
        written = sum(map(bytes_written, self.root.glob("*/*.partial")))
        over_limit = sum(size for _, size, _ in entries) + reserved + needed - self._limit
        over_disk = reserved - written + needed - shutil.disk_usage(self.root).free
        excess, victims = max(over_limit, over_disk), []
        for used_at, size, path in entries:
            if excess > 0 and used_at <= time.time() - GRACE_SECONDS:
                excess -= size
                victims.append(path)
        if excess > 0:
            limit = f"--object-cache-gb ({format_bytes(self._limit)})"
            constraint = limit if over_limit > over_disk else "the disk"
            raise OSError(errno.ENOSPC, f"{constraint} leaves no room for {format_bytes(needed)}")
        for path in victims:
            path.unlink(missing_ok=True)
            path.with_suffix(integrity.RECORD_SUFFIX).unlink(missing_ok=True)


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]

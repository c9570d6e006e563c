"""Objects on the local disk, within a size limit, for launchers that may start together.

    objects-v1/<hash of the prefix's URL>/listing.json
    objects-v1/<hash of the prefix's URL>/<hash of the name, ETag, size and spans>.object

An entry holds those spans at their own offsets. It is renamed into place whole, and never written
again. Its access time says when it was last used.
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

from launcher.checkpoint.sources.bucket.store import Listing, StoredObject
from launcher.checkpoint.sources.cache_files import file_lock, write_atomically
from launcher.checkpoint.streaming.staging import CacheStagingFile, bytes_written
from launcher.host import format_bytes
from launcher.tasks.progress import Progress
from server.layers.parameters import Span

FOLDER = "objects-v1"
# A start opens its entries some time after it finds them. Once they are open, deleting is harmless.
GRACE_SECONDS = 300.0


class ObjectCache:
    """One prefix's part of the cache."""

    def __init__(self, download_dir: str, url: str, limit: int) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(download_dir)), FOLDER)
        self._folder, self._limit = self.root / _digest(url), limit
        self._saving = threading.Lock()  # our own threads would poll the file's lock

    def entry(self, name: str, listed: StoredObject, spans: Sequence[Span]) -> Path:
        return self._folder / f"{_digest(name, listed, spans)}.object"

    def lookup(self, entry: Path, size: int) -> bool:
        """Whether it is there."""
        try:
            status = entry.stat()
        except OSError:
            return False
        with suppress(OSError):  # it is read-only, or another user's
            os.utime(entry, ns=(time.time_ns(), status.st_mtime_ns))
        return status.st_size == size

    def listings(self) -> dict[str, Listing]:
        """As they were at the last start that went well."""
        with suppress(OSError, msgspec.DecodeError):
            content = (self._folder / "listing.json").read_bytes()
            return msgspec.json.decode(content, type=dict[str, Listing])
        return {}

    def save_listings(self, listings: dict[str, Listing]) -> None:
        if listings != self.listings():
            write_atomically(self._folder / "listing.json", msgspec.json.encode(listings))

    def save(self, entry: Path, content: bytes) -> None:
        with self._saving, file_lock(self.root / "room.lock", lambda: None):
            self._make_room(len(content))
            write_atomically(entry, content)

    def reserve(
        self, entry: Path, size: int, progress: Progress, stack: ExitStack
    ) -> CacheStagingFile | None:
        """None if another launcher has fetched it meanwhile."""
        partial, seen = entry.with_suffix(".partial"), 0

        def follow_other_download() -> None:
            nonlocal seen
            before, seen = seen, bytes_written(partial)
            if seen > before:
                progress.note_movement()
            progress.advance()

        with ExitStack() as own:
            own.enter_context(file_lock(entry.with_suffix(".lock"), follow_other_download))
            if self.lookup(entry, size):
                return None
            partial.unlink(missing_ok=True)  # a killed launcher's
            own.callback(partial.unlink, missing_ok=True)
            with file_lock(self.root / "room.lock", progress.advance):
                self._make_room(size)
                staging = CacheStagingFile(size, partial, lambda: partial.replace(entry))
            stack.enter_context(own.pop_all())
            return staging

    def _make_room(self, needed: int) -> None:
        """The least recently used go first, and none goes unless that makes enough room."""
        from filelock import FileLock, Timeout

        promised = 0
        for partial in self.root.glob("*/*.partial"):
            try:
                with FileLock(partial.with_suffix(".lock"), timeout=0, mode=0o666):
                    partial.unlink(missing_ok=True)
            except Timeout:
                with suppress(OSError):  # it has just been published
                    promised += partial.stat().st_size
        entries = sorted(
            (path.stat().st_atime, bytes_written(path), path)
            for path in self.root.glob("*/*.object")
        )
        written = sum(map(bytes_written, self.root.glob("*/*.partial")))
        over_limit = sum(size for _, size, _ in entries) + promised + needed - self._limit
        over_disk = promised - written + needed - shutil.disk_usage(self.root).free
        excess, leaving = max(over_limit, over_disk), []
        for used_at, size, path in entries:
            if excess > 0 and used_at <= time.time() - GRACE_SECONDS:
                excess -= size
                leaving.append(path)
        if excess > 0:
            limit = f"--object-cache-gb ({format_bytes(self._limit)})"
            what = limit if over_limit > over_disk else "the disk"
            raise OSError(errno.ENOSPC, f"{what} leaves no room for {format_bytes(needed)}")
        for path in leaving:
            path.unlink(missing_ok=True)


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]

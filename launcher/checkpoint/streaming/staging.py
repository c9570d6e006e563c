"""Staging files: sparse files that receive a remote file's bytes at their original offsets."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.tasks.progress import Progress
from server.memory_file import create_memory_file

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class StagingFile:
    """A staging file in memory. The kernel frees it when the last process closes it."""

    is_cached = False
    descriptor = -1  # until the file is open

    def __init__(self, size: int, descriptor: int | None = None) -> None:
        self.size = size
        self.descriptor = create_memory_file("launch-server") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, size)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    @property
    def path(self) -> str:
        """A path that a rank can open, even after the file has been renamed."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self.descriptor}"

    def write(self, offset: int, content: "ReadableBuffer") -> int:
        view = memoryview(content)
        written = 0
        while written < len(view):
            written += os.pwrite(self.descriptor, view[written:], offset + written)
        return written

    def free(self, start: int, stop: int) -> None:
        """Free a span's memory, unless a cache is to keep it."""
        if not self.is_cached:  # through libc, because Python's `madvise` holds the GIL
            offset, length = ctypes.c_int64(start), ctypes.c_int64(stop - start)
            ctypes.CDLL(None).fallocate(self.descriptor, _PUNCH_HOLE, offset, length)


class CacheStagingFile(StagingFile):
    """A partial file in a cache. Its creator deletes `partial` if it is never published."""

    is_cached = True

    def __init__(self, size: int, partial: Path, move_into_place: Callable[[], object]) -> None:
        super().__init__(size, os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
        self._move_into_place = move_into_place

    def sync(self) -> None:
        os.fdatasync(self.descriptor)

    def publish(self) -> None:
        self.sync()  # otherwise a crash could leave holes, which read as weights of zero
        self._move_into_place()


class FileProgress:
    """Reports the download of one file into a cache, whichever process is downloading it."""

    def __init__(self, progress: Progress, folder: Path, pattern: str, limit: int = 0) -> None:
        """`pattern` matches the partial files. At most `limit` bytes count as progress."""
        self._progress, self._folder, self._pattern = progress, folder, pattern
        self._remaining, self._seen = limit, 0

    def advance(self, nbytes: int) -> None:
        if nbytes:
            self._progress.note_movement()
        counted = min(nbytes, self._remaining)
        self._remaining -= counted
        self._progress.advance(counted)

    def follow_other_download(self) -> None:
        before, self._seen = self._seen, sum(map(bytes_written, self._folder.glob(self._pattern)))
        self.advance(max(0, self._seen - before))


def bytes_written(path: Path) -> int:
    """Return how much of a sparse file has been written, or 0 if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return 0
    return min(status.st_size, status.st_blocks * 512)

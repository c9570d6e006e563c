"""Locks and atomic writes for caches that are shared with other processes and other users."""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.checkpoint.threads import POLL_SECONDS
from server.errors import LaunchError

logger = logging.getLogger(__name__)


@contextmanager
def file_lock(path: Path, on_poll: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive lock. The kernel releases it if we die, so a stale lock file is harmless.

    `on_poll` runs before each attempt, and may raise to end the wait.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, mode=0o666)
    for _ in _attempts(path, on_poll):
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    try:
        yield
    finally:
        lock.release()


@contextmanager
def shared_lock(path: Path, on_poll: Callable[[], None]) -> Iterator[bool]:
    """Wait for another program's lock, which this user needs only to be able to read.

    Yield whether the lock is held, because some file systems have no locks.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    except PermissionError as error:
        raise LaunchError(
            f"{path} is another user's lock, and cannot be read. Delete it if their download "
            "has ended, or choose another --download-dir."
        ) from error
    try:
        is_locked = False
        with suppress(OSError):
            for _ in _attempts(path, on_poll):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    is_locked = True
                    break
        yield is_locked
    finally:
        os.close(descriptor)


def _attempts(path: Path, on_poll: Callable[[], None]) -> Iterator[None]:
    on_poll()
    yield
    logger.info("Waiting for another process, which holds %s", path)
    while True:
        time.sleep(POLL_SECONDS)
        on_poll()
        yield


def write_atomically(path: Path, content: bytes, *, sync: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # `tempfile` would create it with mode 0600, which other users of the cache could not read.
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Lets work on a thread report its bytes and waits, and learn that its phase has been cancelled."""

import threading

from launcher import host


class CancelledWorkError(Exception):
    """Unwinds a thread whose phase was cancelled."""


class Progress:
    def __init__(self) -> None:
        self.done = 0
        self.total = 0
        self.moved_at = 0.0  # when it last showed that it is alive, by `host.now`
        self.idle_seconds = 0.0  # spent waiting for another phase
        self.source: Progress | None = None  # of the download that this phase reads as it arrives
        # Of a download: how long the ranks waited for it, or None if they begin only after it.
        self.awaited_seconds: float | None = None
        self.cache_seconds = 0.0  # of a download: how long it waited for the cache's disk
        self.compiled_kernels, self.compile_seconds = 0, 0.0  # of a capture, on its slowest rank
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def note_movement(self) -> None:
        self.moved_at = host.now()

    def advance(self, nbytes: int = 0) -> None:
        """Count bytes, from any thread. Raise `CancelledWorkError` if the phase was cancelled."""
        with self._lock:
            self.done += nbytes
        if nbytes:
            self.note_movement()
        if self.cancelled.is_set():
            raise CancelledWorkError

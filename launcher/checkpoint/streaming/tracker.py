"""Shared memory in which the front marks downloaded ranges, and each rank marks finished ones.

Messages would not do, because either side's loop may be busy importing or capturing graphs.
"""

import fcntl
import mmap
import os

_JOINED, _WAITS, _WANTED = 0, 1, 2  # indices of the counters; each reader has its own `_WANTED`
_COUNTER_BYTES = 8


class RangeTracker:
    """Holds the counters, a downloaded flag per range, and a released flag per range and reader.

    Only `_JOINED` needs a lock. For `_WAITS` any change will do, and other cells have one writer.
    """

    def __init__(self, descriptor: int, num_ranges: int, readers: int) -> None:
        """Map the tracker's file. The caller still owns the descriptor."""
        self._readers = readers
        self._downloaded_offset = (_WANTED + readers) * _COUNTER_BYTES
        self._released_offset = self._downloaded_offset + num_ranges
        os.ftruncate(descriptor, size := self._released_offset + num_ranges * readers)
        self._memory = mmap.mmap(descriptor, size)
        self._counters = memoryview(self._memory)[: self._downloaded_offset].cast("q")

    def join(self, descriptor: int) -> int:
        """Return the next reader number. Each reader must have opened its own descriptor."""
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        reader = self._counters[_JOINED]
        self._counters[_JOINED] = reader + 1
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        assert reader < self._readers, "each rank reads a stream once"
        return reader

    def is_downloaded(self, index: int) -> bool:
        return bool(self._memory[self._downloaded_offset + index])

    def mark_downloaded(self, index: int) -> None:
        self._memory[self._downloaded_offset + index] = 1

    def is_released_by_all(self, index: int) -> bool:
        start = self._released_offset + index * self._readers
        return 0 not in self._memory[start : start + self._readers]

    def release(self, reader: int, index: int) -> None:
        self._memory[self._released_offset + index * self._readers + reader] = 1

    def note_wait(self) -> None:
        """Say that a rank has nothing to do until a range arrives."""
        self._counters[_WAITS] += 1

    @property
    def waits(self) -> int:
        return self._counters[_WAITS]

    @property
    def wanted(self) -> int:
        """How many ranges, counted from the first, the slowest reader needs to make progress."""
        return min(self._counters[_WANTED:], default=0)

    def want(self, reader: int, count: int) -> None:
        self._counters[_WANTED + reader] = max(count, self._counters[_WANTED + reader])

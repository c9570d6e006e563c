"""Tells the front how much of its device's memory a rank holds, for /metrics."""

import time

from launcher.ipc import messages
from launcher.ipc.channel import Channel
from server.core.device import Device

_INTERVAL = 1.0  # seconds; reading the allocator's figures is too slow to do at every step


class MemoryReporter:
    def __init__(self, front: Channel) -> None:
        self.device: Device | None = None  # set once the rank has opened it
        self._front = front
        self._reported: tuple[int, int] | None = None
        self._due = 0.0

    def expect_change(self) -> None:
        """Make the next `poll` read the figures, since the rank may be idle for long after it."""
        self._due = 0.0

    def poll(self) -> None:
        if self.device is not None and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            if (use := self.device.memory_use()) is not None and use != self._reported:
                self._reported = use
                self._front.send(messages.DeviceMemory(*use))

"""A rank's end of a socket pair."""

import select
import socket
import threading
from typing import Protocol

from launcher.ipc.messages import Deframer, ForModel, FromRank, ToRank, in_slot
from server.core.protocol import StepResult
from server.framing import frame


class Sender(Protocol):
    def send(self, message: ToRank | FromRank) -> None: ...


class Receiver(Protocol):
    def receive(self, timeout: float | None) -> list[ToRank]: ...


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._deframer = Deframer(ToRank)
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: ToRank | FromRank) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def receive(self, timeout: float | None) -> list[ToRank]:
        """What has arrived, waiting up to `timeout` seconds for it."""
        if not self._poll.poll(None if timeout is None else max(0, timeout) * 1000):
            return []
        if not (data := self._socket.recv(1 << 18)):
            raise ConnectionError("the other end has gone")
        return list(self._deframer.feed(data))


class SlotChannel:
    """Sends on behalf of one model."""

    def __init__(self, channel: Sender, slot: int) -> None:
        self._channel, self._slot = channel, slot

    def send(self, message: ForModel | StepResult) -> None:
        self._channel.send(in_slot(self._slot, message))

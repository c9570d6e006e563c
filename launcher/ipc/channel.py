"""A rank's end of a socket pair, which leads to the front or to another rank."""

import select
import socket
import threading
from typing import Protocol

from launcher.ipc.messages import FromRank, ModelMessage, ToRank, for_model
from server.core.protocol import StepResult
from server.framing import Deframer, frame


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
        """Return the messages that have arrived, waiting up to `timeout` seconds for any."""
        if not self._poll.poll(None if timeout is None else max(0, timeout) * 1000):
            return []
        if not (data := self._socket.recv(1 << 18)):
            raise ConnectionError("the other end has gone")
        return list(self._deframer.feed(data))


class ModelChannel:
    """Sends messages on behalf of one model."""

    def __init__(self, channel: Sender, model_index: int) -> None:
        self._channel, self._model_index = channel, model_index

    def send(self, message: ModelMessage | StepResult) -> None:
        self._channel.send(for_model(self._model_index, message))

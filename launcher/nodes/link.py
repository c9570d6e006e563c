"""The front's end of its relay."""

import asyncio
import socket
from collections.abc import Callable

from msgspec import msgpack

from launcher.ipc.messages import Deframer
from launcher.nodes import messages as n
from server.framing import frame


class Link(asyncio.Protocol):
    """If the relay's rank dies, this falls silent: the front hears of that from the rank."""

    def __init__(self, end: socket.socket, receive: Callable[[n.FromRelay], None]) -> None:
        self._end, self._receive = end, receive
        self._deframer = Deframer(n.FromRelay)
        self._transport: asyncio.Transport | None = None

    @property
    def is_open(self) -> bool:
        return self._transport is not None and not self._transport.is_closing()

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=self._end)

    def post(self, mailbox: str, message: n.Signed | n.ToFollower, confirm: bool = False) -> None:
        if self._transport is not None and self.is_open:
            self._transport.write(frame(n.Post(mailbox, msgpack.encode(message), confirm)))

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        for event in self._deframer.feed(data):
            self._receive(event)

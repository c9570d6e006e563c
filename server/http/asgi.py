"""Plain ASGI requests and responses, for the gateway, which runs before FastAPI is imported."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import msgspec

from server.frontend import limits
from server.http.connections import limits as connection_limits
from server.http.errors import ApiError

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

LINGER_S = 2  # how long we keep reading from a client whose request we have refused


class TextReply(NamedTuple):
    """A handler's reply that is not JSON."""

    body: bytes
    content_type: str


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


class BodyBudget:
    """Limits the total memory of the request bodies that are still arriving."""

    def __init__(self) -> None:
        self._reserved = 0

    def reserve(self, size: int) -> None:
        if self._reserved + size > connection_limits.PARTIAL_BODY_BYTES:
            raise ApiError(503, "The server is receiving too many large requests.")
        self._reserved += size

    def release(self, size: int) -> None:
        self._reserved -= size


class Exchange:
    """One request and its response."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.send = send
        self._receive = receive
        self._more_body = True

    async def read_body(self, budget: BodyBudget) -> bytes:
        """Read the whole body. Raise `ConnectionResetError` if the client disconnects first."""
        declared = int(header(self.scope, b"content-length") or 0)
        body = bytearray()
        try:
            while max(declared, len(body)) <= limits.BODY_BYTES:
                chunk = await self._read_chunk()
                # The last chunk needs no budget, so a small request always gets through.
                if not self._more_body and len(body) + len(chunk) <= limits.BODY_BYTES:
                    return b"".join((body, chunk))
                budget.reserve(len(chunk))
                body += chunk
        finally:
            budget.release(len(body))
        raise ApiError(413, f"The request body is over the limit of {limits.BODY_BYTES} bytes.")

    async def while_connected(self, work: Awaitable[None]) -> None:
        """Await `work`, and cancel it if the client disconnects. Read the body first."""
        try:
            async with asyncio.timeout(None) as cancel_scope:
                watcher = asyncio.create_task(self._cancel_on_disconnect(cancel_scope))
                try:
                    await work
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancel_scope.expired():
                raise

    async def respond(self, status: int, reply: object, headers: Mapping[str, str]) -> None:
        """Send a `TextReply` as it is, or any other value as JSON."""
        if not isinstance(reply, TextReply):
            reply = TextReply(msgspec.json.encode(reply), "application/json")
        body, content_type = reply
        fields = {"content-type": content_type, **headers, "content-length": str(len(body))}
        encoded = [(name.encode(), value.encode()) for name, value in fields.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": encoded})
        await self.send({"type": "http.response.body", "body": body, "more_body": True})
        if self._more_body:
            # Closing with unread data resets the connection, and the client would lose the reply.
            with contextlib.suppress(TimeoutError, ConnectionResetError):
                async with asyncio.timeout(LINGER_S):
                    while self._more_body:
                        await self._read_chunk()
        await self.send({"type": "http.response.body"})

    async def _cancel_on_disconnect(self, cancel_scope: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        cancel_scope.reschedule(0)

    async def _read_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ConnectionResetError
        self._more_body = message["more_body"]
        chunk: bytes = message["body"]
        return chunk

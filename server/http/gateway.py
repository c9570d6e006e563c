"""What every request passes through first. It answers probes itself, and guards the app."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from email.utils import formatdate

from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle
from server.http.access_log import RequestRecord
from server.http.asgi import App, BodyBudget, Exchange, Message, Receive, Scope, Send, replay
from server.http.auth import authorize
from server.http.connections.pool import ConnectionPool
from server.http.errors import EXPECTED_ERRORS, ApiError, is_anthropic, to_api_error
from server.http.options import HttpOptions
from server.http.probes import HttpCounts, Probes

_SHUTTING_DOWN = "The server is shutting down."


class Gateway:
    def __init__(
        self, lifecycle: Lifecycle, options: HttpOptions, frontends: Frontends, pool: ConnectionPool
    ) -> None:
        self.app: App | None = None
        self.keeps_alive = True
        self._counts = HttpCounts()
        self.probes = Probes(lifecycle, options, frontends, self._counts)
        self.app_decided = asyncio.Event()  # Set when the app is loaded, or the server stops.
        self._lifecycle = lifecycle
        self._frontends = frontends
        self._options = options
        self._pool = pool
        self._body_budget = BodyBudget()
        origins = options.allowed_origins
        self._handle = _with_cors(self._answer, origins) if origins else self._answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = RequestRecord(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], *self._headers(scope["path"], record)]
            await send(message)

        try:
            await self._handle(scope, receive, send_with_headers)
        finally:
            if refusal := scope.get("refusal"):  # To the handler, the client seemed to leave.
                record.status = refusal.status
                record.note_error(refusal)
            if scope["path"] not in self.probes.routes:
                self._counts.responses[record.status] += 1
                if self._options.access_log:
                    record.log(scope)

    def _headers(self, path: str, record: RequestRecord) -> Iterator[tuple[bytes, bytes]]:
        yield b"date", formatdate(usegmt=True).encode()
        yield b"x-request-id", record.id.encode()
        if is_anthropic(path):
            yield b"request-id", record.id.encode()
        if not self.keeps_alive or self._lifecycle.state == "draining":
            yield b"connection", b"close"

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, path, record = Exchange(scope, receive, send), scope["path"], scope["record"]
        try:
            with contextlib.suppress(ConnectionResetError):
                await (self.probes.answer if path in self.probes.routes else self._serve)(exchange)
        except EXPECTED_ERRORS as cause:
            error = to_api_error(cause)
            record.note_error(error)
            reply = error.reply_for(path, record.id)
            await exchange.respond_json(error.status, reply, error.headers)

    async def _serve(self, exchange: Exchange) -> None:
        if node := self._options.node_rank:
            raise ApiError(404, f"This is node {node}, which answers only probes. Node 0 serves.")
        authorize(exchange.scope, self._options)
        if exchange.scope["late"]:
            raise ApiError(503, _SHUTTING_DOWN)
        body = await exchange.read_body(self._body_budget)
        if self._pool.crowded:
            error = ApiError(503, "The server has no connection to spare.")
            error.headers["connection"] = "close"
            raise error
        # A client that disconnects cancels its handler, on every route.
        await exchange.while_connected(self._forward(exchange, body))

    async def _forward(self, exchange: Exchange, body: bytes) -> None:
        app = self.app or await self._wait_for_app()
        await app(exchange.scope, replay(body), exchange.send)

    async def _wait_for_app(self) -> App:
        self._counts.awaiting_app += 1
        try:
            await self.app_decided.wait()
        finally:
            self._counts.awaiting_app -= 1
        if self.app is not None:
            return self.app
        if self._lifecycle.state == "failed":
            await self._frontends.first.lifecycle.model()  # Raises the cause.
        raise ApiError(503, _SHUTTING_DOWN)


def _with_cors(app: App, origins: Sequence[str]) -> App:
    from starlette.middleware.cors import (
        CORSMiddleware,
    )  # Without the flag, probes need none of it.

    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )

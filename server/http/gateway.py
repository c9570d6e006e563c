"""The ASGI app that uvicorn calls for every request.

It answers probes itself. For any other request it checks the key, reads the body within the
limits, waits for the FastAPI app and the route's handler to be imported, and passes the request on.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from email.utils import formatdate
from functools import partial

from server.http.access_log import RequestRecord
from server.http.asgi import App, BodyBudget, Exchange, Message, Receive, Scope, Send
from server.http.auth import authorize
from server.http.connections.pool import ConnectionPool
from server.http.context import ServerContext
from server.http.errors import EXPECTED_ERRORS, ApiError, is_anthropic, to_api_error
from server.http.routes import (
    APP_ROUTES,
    PROBES,
    ROUTES,
    get_handler,
    import_handlers,
    is_imported,
    route_pattern,
)

_SHUTTING_DOWN = "The server is shutting down."


class Gateway:
    def __init__(self, context: ServerContext, pool: ConnectionPool) -> None:
        import_handlers(PROBES)
        self.app: App | None = None
        self.app_loaded_or_stopped = asyncio.Event()
        self.keeps_alive = True
        self.open_requests = 0  # not counting probes
        self._importing = asyncio.Lock()  # It is FIFO, so the first requests keep their order.
        self._context = context
        self._pool = pool
        self._body_budget = BodyBudget()
        origins = context.options.allowed_origins
        self._handle = _with_cors(self._answer, origins) if origins else self._answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["root_path"]:
            _remove_root_path(scope)
        record = scope["record"] = RequestRecord(scope)
        try:
            await self._handle(scope, receive, partial(self._send_with_headers, scope, send))
        finally:
            # If the connection refused the request, the handler saw only a disconnect.
            if refusal := scope.get("refusal"):
                record.status = refusal.status
                record.note_error(refusal)
            if scope["path"] not in PROBES:
                self._context.responses_by_status[record.status] += 1
                if self._context.options.access_log:
                    record.log(scope)
                if self._context.tracer is not None:
                    self._context.tracer.trace_request(record, scope)

    async def _send_with_headers(self, scope: Scope, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            record = scope["record"]
            record.status = message["status"]
            message["headers"] = [*message["headers"], *self._headers(scope["path"], record)]
        await send(message)

    def _headers(self, path: str, record: RequestRecord) -> Iterator[tuple[bytes, bytes]]:
        yield b"date", formatdate(usegmt=True).encode()
        yield b"x-request-id", record.id.encode()
        if is_anthropic(path):
            yield b"request-id", record.id.encode()
        if not self.keeps_alive or self._context.lifecycle.state == "draining":
            yield b"connection", b"close"

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, path, record = Exchange(scope, receive, send), scope["path"], scope["record"]
        try:
            with contextlib.suppress(ConnectionResetError):
                await (self._answer_probe if path in PROBES else self._admit)(exchange)
        except EXPECTED_ERRORS as cause:
            error = to_api_error(cause)
            record.note_error(error)
            await exchange.respond(error.status, error.reply_for(path, record.id), error.headers)

    async def _answer_probe(self, exchange: Exchange) -> None:
        if exchange.scope["method"] not in ("GET", "HEAD"):
            raise ApiError(405, "Method Not Allowed", headers={"allow": "GET, HEAD"})
        handler = await get_handler(PROBES[exchange.scope["path"]])
        await exchange.respond(200, await handler.function(self._context), {})

    async def _admit(self, exchange: Exchange) -> None:
        if node := self._context.options.node_rank:
            raise ApiError(404, f"This is node {node}, which answers only probes. Node 0 serves.")
        authorize(exchange.scope, self._context.options)
        if exchange.scope["late"]:
            raise ApiError(503, _SHUTTING_DOWN)
        body = await exchange.read_body(self._body_budget)
        if self._pool.is_nearly_full:
            headers = {"connection": "close"}
            raise ApiError(503, "The server has no connection to spare.", headers=headers)
        # On every route, the handler is cancelled if its client disconnects.
        await exchange.while_connected(self._forward(exchange, body))

    async def _forward(self, exchange: Exchange, body: bytes) -> None:
        self.open_requests += 1
        try:
            app = await self._wait_for_app(exchange.scope["path"])
            await app(exchange.scope, partial(_replay_body, body), exchange.send)
        finally:
            self.open_requests -= 1

    async def _wait_for_app(self, path: str) -> App:
        self._context.requests_awaiting_app += 1
        try:
            if self.app is None:
                await self.app_loaded_or_stopped.wait()
            if self.app and (route := APP_ROUTES.get(path)) and not is_imported(route):
                async with self._importing:
                    await get_handler(route)
        finally:
            self._context.requests_awaiting_app -= 1
        if self.app is not None:
            return self.app
        if self._context.lifecycle.state == "failed":
            await self._context.frontends.first.lifecycle.model()  # This raises the failure.
        raise ApiError(503, _SHUTTING_DOWN)


def _remove_root_path(scope: Scope) -> None:
    """Leave the route's own path in the scope, whether or not the proxy has removed the prefix.

    uvicorn puts the prefix before every path. The scope loses `root_path` too, or the router would
    remove it once more, and so choose a route other than the one whose key was checked.
    """
    root, scope["root_path"] = scope["root_path"], ""
    scope["raw_path"] = scope["raw_path"][len(root) :]
    path = scope["path"] = scope["path"][len(root) :]
    if path not in ROUTES and route_pattern(path.removeprefix(root)):
        scope["path"] = path.removeprefix(root)


async def _replay_body(body: bytes) -> Message:
    return {"type": "http.request", "body": body, "more_body": False}


def _with_cors(app: App, origins: Sequence[str]) -> App:
    # Without --allowed-origins, the probes should not wait for Starlette's import.
    from starlette.middleware.cors import CORSMiddleware

    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )

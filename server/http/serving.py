"""The HTTP server, which the launcher runs on its own event loop and socket.

Importing this module does not import FastAPI, so probes are answered early in a start.
"""

import asyncio
import contextlib
import socket
from contextlib import suppress

from server.frontend.lifecycle import Lifecycle
from server.http.access_log import RequestTracer
from server.http.connections import limits
from server.http.connections.pool import ConnectionPool
from server.http.context import ServerContext
from server.http.gateway import Gateway
from server.http.options import HttpOptions
from server.http.routes import APP_ROUTES, get_handler

_IDLE_CHECK_SECONDS = 1.0


class HttpServer:
    """Serves a socket that is already listening. The caller handles signals and logging."""

    def __init__(
        self,
        sock: socket.socket,
        lifecycle: Lifecycle,
        options: HttpOptions,
        tracer: RequestTracer | None = None,
    ) -> None:
        max_sequences = options.max_running_requests + options.max_queued_requests
        self.context = ServerContext(lifecycle, options, max_sequences, tracer)
        self._pool = ConnectionPool(sock, max_sequences + limits.SPARE_CONNECTIONS)
        self._gateway = Gateway(self.context, self._pool)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def start(self) -> None:
        """Start answering probes. Other requests wait until `load_app` has returned."""
        self._loop = asyncio.get_running_loop()
        self._pool.start(self._gateway, self.context.options)

    def load_app(self) -> None:
        """Import FastAPI and build the app. This blocks, so call it on a worker thread."""
        from server.http.app import build_app

        self._gateway.app = build_app(self.context)
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The start was aborted and closed the loop.
                self._loop.call_soon_threadsafe(self._gateway.app_loaded_or_stopped.set)

    async def preload_handlers(self) -> None:
        """Import the common handlers while no request is open. Call it after `load_app`."""
        await asyncio.sleep(_IDLE_CHECK_SECONDS)  # This keeps the work out of a quick start.
        for route in APP_ROUTES.values():
            if not route.lazy:
                while self._gateway.open_requests:
                    await asyncio.sleep(_IDLE_CHECK_SECONDS)
                # Descriptors may have run out. The route's first request then imports it.
                with suppress(OSError):
                    await get_handler(route)

    def stop_keeping_alive(self) -> None:
        """Send `Connection: close` with every later reply, so that clients reconnect."""
        self._gateway.keeps_alive = False

    def close_kept_connections(self) -> None:
        """Close each keep-alive connection: now if it is idle, or else after its reply."""
        self._pool.close_keep_alive()

    def begin_drain(self) -> None:
        """Serve every request that has been sent so far, and answer later ones with 503."""
        self._pool.begin_drain()

    async def drained(self) -> None:
        """Wait until every request that was sent before `begin_drain` has been answered."""
        await self._pool.drained()

    async def stop(self) -> None:
        """Stop listening, give unfinished replies a moment, and close every connection."""
        self._gateway.app_loaded_or_stopped.set()
        await self._pool.stop()

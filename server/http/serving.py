"""The HTTP server, on the caller's loop and socket. Importing this does not import FastAPI."""

import asyncio
import contextlib
import socket

from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle
from server.http.connections import limits
from server.http.connections.pool import ConnectionPool
from server.http.gateway import Gateway
from server.http.options import HttpOptions


class HttpServer:
    def __init__(self, sock: socket.socket, lifecycle: Lifecycle, options: HttpOptions) -> None:
        """`sock` is bound and listening. Signals and logging are the caller's."""
        max_sequences = options.max_running_requests + options.max_queued_requests
        self._lifecycle = lifecycle
        self._options = options
        self._frontends = Frontends(lifecycle, max_sequences, options.other_model_names)
        self._pool = ConnectionPool(sock, max_sequences + limits.SPARE_CONNECTIONS)
        self._gateway = Gateway(lifecycle, options, self._frontends, self._pool)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def start(self) -> None:
        """Answer probes from now on, and hold other requests until `load_app` is done."""
        self._loop = asyncio.get_running_loop()
        self._pool.start(self._gateway)

    def load_app(self) -> None:
        """Import FastAPI and build the routes. Blocks, so call it on a worker thread."""
        from server.http.app import build_app

        self._gateway.app = build_app(self._options, self._frontends, self._gateway.probes)
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed: the start was cut short.
                self._loop.call_soon_threadsafe(self._gateway.app_decided.set)

    def stop_keeping_alive(self) -> None:
        """Each reply from now on tells its client to connect anew."""
        self._gateway.keeps_alive = False

    def close_kept_connections(self) -> None:
        """Those that have had no such reply: at once if idle, or else after their answer."""
        self._pool.close_kept()

    def begin_drain(self) -> None:
        """Serve every request that has been sent so far, and answer later ones with 503."""
        self._pool.begin_drain()

    async def drained(self) -> None:
        """After `begin_drain`, wait until those requests have been answered."""
        await self._pool.drained()

    async def stop(self) -> None:
        """Stop listening, let responses under way finish if they are quick, and hang up."""
        self._gateway.app_decided.set()
        await self._pool.stop()

"""Accepts connections for `HttpServer`, and keeps them within the limit on file descriptors.

asyncio's own server accepts until the descriptors run out, and then no probe can connect.
"""

import asyncio
import contextlib
import itertools
import logging
import resource
import socket
import time

from server.http.asgi import App
from server.http.connections.protocol import HttpConnection, UvicornState
from server.http.options import HttpOptions

logger = logging.getLogger(__name__)

_OTHER_DESCRIPTORS = 96  # left for checkpoint files, ranks and child processes
_PROBE_CONNECTIONS = 16  # reserved, so that long requests cannot take every connection
_ACCEPTS_PER_TURN = 16
_EVICTION_GRACE_S = 0.02  # A client needs a moment between connecting and sending.
_RETRY_S = 0.005
_WARNING_INTERVAL_S = 60
_STOP_GRACE_S = 0.3
_HANDSHAKE_GRACE_S = 1.0  # for a client that connected before a drain to send its first request


class ConnectionPool:
    def __init__(self, listener: socket.socket, wanted: int) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = min(wanted, max(descriptors - _OTHER_DESCRIPTORS, descriptors // 2))
        self._listener = listener
        self._uvicorn: UvicornState | None = None
        self._connections: set[HttpConnection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        # The connections that wait for their client, and their last activity, oldest first.
        self._waiting: dict[HttpConnection, float] = {}
        # None until a drain begins. Then the connections with a request from before the drain.
        self._draining: set[HttpConnection] | None = None
        self._drained = asyncio.Event()
        self._waits_for_handshakes = True
        self._retry: asyncio.TimerHandle | None = None
        self._warn_after = 0.0

    @property
    def is_nearly_full(self) -> bool:
        """Return True if one more long request would leave too few connections for probes."""
        return len(self._connections) - len(self._waiting) > self._limit - _PROBE_CONNECTIONS

    def start(self, app: App, options: HttpOptions) -> None:
        self._uvicorn = UvicornState(app, options)
        self._listener.setblocking(False)
        self._listen()

    def close_keep_alive(self) -> None:
        for connection in list(self._connections):
            connection.close_if_keep_alive()

    def begin_drain(self) -> None:
        """Record every request sent so far, including those still in the kernel's buffers."""
        self._accept(self._limit - len(self._connections))
        self._draining = set(filter(self._has_work, self._connections))
        if not self._draining:
            self._drained.set()
        asyncio.get_running_loop().call_later(_HANDSHAKE_GRACE_S, self._end_handshake_grace)

    async def drained(self) -> None:
        await self._drained.wait()

    async def stop(self) -> None:
        """Stop listening, give unfinished replies a moment, and close every connection."""
        if self._uvicorn is None or self._listener.fileno() < 0:
            return
        self._stop_listening()
        self._listener.close()
        await asyncio.gather(*self._opening)
        for connection in list(self._connections):
            connection.shutdown()  # This closes it now if it is idle, or else after its reply.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_GRACE_S):
                while self._connections:
                    await asyncio.sleep(_RETRY_S)
        for connection in list(self._connections):
            connection.hang_up()
        if handlers := self._uvicorn.handlers:  # The disconnects above have cancelled them.
            await asyncio.wait(handlers, timeout=0.05)

    def changed(self, connection: HttpConnection) -> None:
        self._waiting.pop(connection, None)
        if connection.awaits_client and connection in self._connections:
            self._waiting[connection] = time.monotonic()
        if self._draining and connection in self._draining and not self._has_work(connection):
            self._mark_drained(connection)

    def lost(self, connection: HttpConnection) -> None:
        self._connections.discard(connection)
        self._waiting.pop(connection, None)
        self._mark_drained(connection)

    def is_late(self, connection: HttpConnection) -> bool:
        return self._draining is not None and connection not in self._draining

    def _has_work(self, connection: HttpConnection) -> bool:
        if self._waits_for_handshakes and connection.is_opening_tls:
            return True
        return connection.has_request or connection.has_unread_bytes()

    def _end_handshake_grace(self) -> None:
        """Check every connection again: unread bytes of TLS may not have been a request."""
        self._waits_for_handshakes = False
        for connection in list(self._draining or ()):
            if not self._has_work(connection):
                self._mark_drained(connection)

    def _mark_drained(self, connection: HttpConnection) -> None:
        if self._draining:
            self._draining.discard(connection)
            if not self._draining:
                self._drained.set()

    def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._listener, self._accept, _ACCEPTS_PER_TURN)

    def _stop_listening(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        if self._retry is not None:
            self._retry.cancel()

    def _accept(self, max_count: int) -> None:
        for _ in range(max_count):
            is_full = len(self._connections) >= self._limit
            if is_full and self._longest_waiting() is None:
                self._retry_later()
                return
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:  # The client has already gone.
                continue
            except OSError as error:  # Another part of the process has used up the descriptors.
                self._evict(f"No connection can be accepted: {error.strerror}")
                self._retry_later()
                return
            if is_full:
                self._evict(f"All {self._limit} connections are in use")
            self._open(sock)

    def _retry_later(self) -> None:
        self._stop_listening()
        self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._listen)

    def _longest_waiting(self) -> HttpConnection | None:
        latest = time.monotonic() - _EVICTION_GRACE_S
        for connection, since in itertools.islice(self._waiting.items(), _PROBE_CONNECTIONS):
            # Unread bytes on an idle connection are a new request.
            if since < latest and (connection.has_request or not connection.has_unread_bytes()):
                return connection
        return None

    def _evict(self, cause: str) -> None:
        if (connection := self._longest_waiting()) is not None:
            connection.hang_up()
            self.lost(connection)
        if (now := time.monotonic()) > self._warn_after:
            self._warn_after = now + _WARNING_INTERVAL_S
            logger.warning("%s. Closing idle and stalled connections. Check `ulimit -n`.", cause)

    def _open(self, sock: socket.socket) -> None:
        assert self._uvicorn is not None
        sock.setblocking(False)
        # Without this a small write can wait 40 ms for an acknowledgement. asyncio sets it only on
        # a socket made with IPPROTO_TCP. A client that connected early would not inherit it.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = HttpConnection(self._uvicorn, sock, self)

        async def attach() -> None:
            try:
                loop = asyncio.get_running_loop()
                await loop.connect_accepted_socket(connection.outer_protocol, sock)
            except OSError:
                sock.close()
                self.lost(connection)

        self._connections.add(connection)
        task = asyncio.create_task(attach())
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

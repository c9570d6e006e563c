"""Adds size and time limits to uvicorn's HTTP/1.1 protocol. The pool makes the connections.

This is the only module that knows uvicorn's and asyncio's internals.
A test lists the ones that it uses.
"""

import asyncio
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections import deque
from email.utils import formatdate
from typing import Protocol

import httptools
import msgspec
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from server.http.asgi import LINGER_S, App
from server.http.connections import limits
from server.http.errors import ApiError
from server.http.options import HttpOptions

_READ_BYTES = 2**15  # One read is parsed in one go. asyncio's 256 KiB can be 40,000 tiny chunks.
_REFUSAL_HEADERS = (
    b"date: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
)


class ConnectionOwner(Protocol):
    def changed(self, connection: "HttpConnection") -> None:
        """Note that the connection has sent or received something."""

    def lost(self, connection: "HttpConnection") -> None: ...

    def is_late(self, connection: "HttpConnection") -> bool:
        """Return True if a drain has begun, and the connection has no request from before it."""


class UvicornState:
    """uvicorn's configuration and state, which all connections share."""

    def __init__(self, app: App, options: HttpOptions) -> None:
        certfile, keyfile, ca_certs = options.tls or (None, None, None)
        self.state = ServerState()
        self.config = Config(
            app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
            root_path=options.root_path,
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
            ssl_ca_certs=ca_certs,
            # The kubelet has no certificate to show, so the key check requires one instead.
            ssl_cert_reqs=ssl.CERT_OPTIONAL if ca_certs else ssl.CERT_NONE,
        )
        self.config.load()

    @property
    def handlers(self) -> set[asyncio.Task[None]]:
        return self.state.tasks


class HttpConnection(HttpToolsProtocol):
    """One client's connection. It adds three keys to a request's scope, for the gateway.

    `late` is True if the request arrived after a drain began. `refusal` is an error sent from here.
    `has_client_certificate` is True if the client has shown a certificate that was verified.
    """

    def __init__(self, uvicorn: UvicornState, sock: socket.socket, owner: ConnectionOwner) -> None:
        super().__init__(uvicorn.config, uvicorn.state, {})
        self.url = b""
        self.tcp_transport: asyncio.Transport | None = None  # With TLS, `transport` wraps it.
        self._has_client_certificate = False
        self._socket = sock
        self._owner = owner
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._receiving = False  # whether only part of a request has arrived
        self._overhead_bytes = 0  # received since the last piece of a body, or the last whole head
        self._body_bytes = 0  # received since the timer was set
        self._refusal: ApiError | None = None

    @property
    def has_request(self) -> bool:
        return bool(self._unanswered)

    @property
    def awaits_client(self) -> bool:
        """Return True if the client is idle, is still sending, or is not reading its reply."""
        return not self._unanswered or self._unanswered[0].more_body or self.flow.write_paused

    @property
    def is_opening_tls(self) -> bool:
        """Return True from a TLS connection's accept until its first request has arrived."""
        return self.config.ssl is not None and self.cycle is None

    def outer_protocol(self) -> asyncio.BaseProtocol:
        """Return the protocol that reads from the socket."""
        return _TlsLayer(self, self.config.ssl, self._owner) if self.config.ssl else self

    def has_unread_bytes(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def close_if_keep_alive(self) -> None:
        """Close after the reply to the last request, unless another has begun to arrive."""
        if self.cycle is not None and not self._receiving and not self.has_unread_bytes():
            self.shutdown()

    def shutdown(self) -> None:
        if self.transport is None:  # The TLS handshake has not finished.
            self.hang_up()
        elif not self.transport.is_closing():
            super().shutdown()

    def hang_up(self) -> None:
        (self.tcp_transport or self.transport).abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        self._has_client_certificate = bool(transport.get_extra_info("peercert"))
        # uvicorn starts its idle timer only after a response, so start one for a new connection.
        self.timeout_keep_alive_task = self.loop.call_later(limits.IDLE_SECONDS, transport.close)
        self._owner.changed(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        self._unset_keepalive_if_required()
        self._disconnect_handlers()
        super().connection_lost(exc)
        self._owner.lost(self)

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        self._unset_keepalive_if_required()
        self._receiving = True
        self._overhead_bytes += len(data)
        try:
            self._feed(data)
            # The parser buffers an unfinished header silently, so count the bytes that we feed it.
            self._check_head(self._overhead_bytes)
        except (httptools.HttpParserError, ApiError):
            self._refuse(self._refusal or ApiError(400, "This is not a valid HTTP/1.1 request."))
        else:
            if self._receiving and self._timer is None:
                self._set_timer()
        self._owner.changed(self)

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= limits.PIPELINED_REQUESTS:
            self._stop_parsing(400, "Too many requests were sent without waiting for an answer.")
        self._receiving = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADER_LINES:
            self._stop_parsing(431, f"There are over {limits.HEADER_LINES} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._check_head(len(self.url) + sum(len(k) + len(v) + 4 for k, v in self.headers))
        self._overhead_bytes = 0
        if not self.parser.should_upgrade():
            self.scope["late"] = self._owner.is_late(self)  # type: ignore[typeddict-unknown-key]
            self.scope["has_client_certificate"] = self._has_client_certificate  # type: ignore[typeddict-unknown-key]
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._overhead_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._receiving = False
            self._cancel_timer()
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        self._owner.changed(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._owner.changed(self)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._owner.changed(self)

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # We decline every upgrade, but the parser now treats the body as another protocol.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):  # CONNECT is an upgrade even with no such header.
            self._stop_parsing(400, "This server is not a proxy.")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def _check_head(self, size: int) -> None:
        if size > limits.HEAD_BYTES:
            self._stop_parsing(431, f"The headers are over the limit of {limits.HEAD_BYTES} bytes.")

    def _stop_parsing(self, status: int, message: str) -> None:
        self._refusal = ApiError(status, message)  # The parser would hide the exception.
        raise self._refusal

    def _set_timer(self) -> None:
        self._body_bytes = 0
        self._timer = self.loop.call_later(limits.RECEIVE_SECONDS, self._on_timer)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        # A pipelined request is not late: we stopped reading to finish the one before it.
        is_queued = bool(self._unanswered) and not self._unanswered[0].more_body
        if is_queued or self._body_bytes >= limits.RECEIVE_BYTES:
            self._set_timer()
        else:
            self._refuse(ApiError(408, "The request did not arrive in time."))
            self._owner.changed(self)

    def _refuse(self, error: ApiError) -> None:
        """Send an error without calling the app, and close the connection."""
        self._refusal = error
        self._cancel_timer()
        # The client would mistake the error for the reply to an earlier request, or for part of it.
        is_ambiguous = any(
            cycle.response_started or not cycle.more_body for cycle in self._unanswered
        )
        scopes = [cycle.scope for cycle in self._unanswered]
        self._disconnect_handlers()
        if is_ambiguous or self.transport.is_closing():
            self.hang_up()
            return
        for scope in scopes:
            scope["refusal"] = error  # type: ignore[typeddict-unknown-key]
        path = self.url.partition(b"?")[0].decode("latin-1")
        body = msgspec.json.encode(error.reply_for(path, None))
        head = _REFUSAL_HEADERS % (formatdate(usegmt=True).encode(), len(body))
        self.transport.write(STATUS_LINE[error.status] + head + body)
        # Keep reading for a while. Closing with unread data would reset the connection.
        self.flow.resume_reading()
        self._timer = self.loop.call_later(LINGER_S, self.hang_up)

    def _disconnect_handlers(self) -> None:
        """Tell every handler. uvicorn tells only the newest, which may not be the running one."""
        while self._unanswered:
            cycle = self._unanswered.pop()
            cycle.disconnected = True
            cycle.message_event.set()


class _TlsLayer(SSLProtocol):
    """asyncio's TLS, which here also keeps a connection within the limits during its handshake."""

    max_size = _READ_BYTES  # asyncio would allocate 256 KiB for each connection.

    def __init__(
        self, connection: HttpConnection, context: ssl.SSLContext, owner: ConnectionOwner
    ) -> None:
        super().__init__(
            connection.loop,
            connection,
            context,
            waiter=None,  # type: ignore[arg-type]
            server_side=True,
            ssl_handshake_timeout=limits.RECEIVE_SECONDS,
        )
        self._connection, self._owner = connection, owner

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._connection.tcp_transport = transport
        self._owner.changed(self._connection)  # The pool can now evict a stalled handshake.
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self._connection.transport is None:  # asyncio tells it only after a handshake.
            self._owner.lost(self._connection)

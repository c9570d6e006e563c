"""An HTTP proxy on loopback that throttles, delays and breaks what passes through it."""

import http.client
import re
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

_PIECE = 16 << 10


class Request(NamedTuple):
    path: str
    span: tuple[int, int] | None
    headers: dict[str, str]
    time: float


class Answer(NamedTuple):
    """A fault that stands in for the server's answer."""

    status: int
    body: str = ""
    headers: tuple = ()


class Proxy(ThreadingHTTPServer):
    """A fault is an `Answer`, "drop" (no answer), "hang", or, half-way, "cut" or "stall"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []
        self.delay, self.bytes_per_second = 0, None
        self.holds = lambda request: False  # such a request waits for as long as this says so
        self.closed, self._lock = threading.Event(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def fail(self, pattern, *faults):
        """The next requests whose path matches meet these, in turn."""
        self.faults += [(pattern, fault) for fault in faults]

    def take_fault(self, path):
        with self._lock:
            found = next((each for each in self.faults if re.search(each[0], path)), None)
            if found:
                self.faults.remove(found)
            return found and found[1]

    def weight_spans(self):
        """The file and the bytes of each request for weights, in order."""
        names = ((urlsplit(each.path).path.rpartition("/")[2], each) for each in self.requests)
        return [
            (name, each.span) for name, each in names if name.endswith((".safetensors", ".bin"))
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or "")
        span = asked and (int(asked[1]), int(asked[2]) + 1)
        headers = {name.lower(): value for name, value in self.headers.items()}
        proxy.requests.append(request := Request(self.path, span, headers, time.monotonic()))
        time.sleep(proxy.delay)
        while proxy.holds(request) and not proxy.closed.wait(0.01):
            pass
        fault = proxy.take_fault(self.path)
        with suppress(ConnectionError):
            if isinstance(fault, Answer):
                length = ("content-length", len(fault.body))
                self._send(fault.status, [length, *fault.headers], fault.body.encode())
            elif fault not in ("drop", "hang"):
                status, headers, body = self._forward()
                self._send(status, headers, body[: len(body) // 2] if fault else body)
        if fault in ("hang", "stall"):
            proxy.closed.wait()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _forward(self):
        with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            body = self.rfile.read(int(self.headers["content-length"] or 0)) or None
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            return response.status, response.getheaders(), response.read()

    def _send(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) * (self.command != "HEAD"), _PIECE):
            self.wfile.write(body[start : start + _PIECE])
            time.sleep(_PIECE / (self.server.bytes_per_second or float("inf")))

    def log_message(self, *args):
        """Keep the tests' output clean."""

"""An OTLP/HTTP receiver on loopback, which decodes with OpenTelemetry's own message classes."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.posts.append((self.path, self.headers, body))
        self.server.answering.wait()
        self.send_response(self.server.status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.status, self.answering = [], 200, threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def resources(self):
        requests = [ExportTraceServiceRequest.FromString(body) for *_, body in self.posts]
        return [resource for request in requests for resource in request.resource_spans]

    def spans(self, name=None):
        scopes = [scope for resource in self.resources() for scope in resource.scope_spans]
        return [span for scope in scopes for span in scope.spans if name in (None, span.name)]

    def children(self, parent):
        return {span.name: span for span in self.spans() if span.parent_span_id == parent.span_id}


def attributes(owner):
    return {
        item.key: getattr(item.value, item.value.WhichOneof("value")) for item in owner.attributes
    }

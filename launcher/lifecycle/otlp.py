"""Sends spans with OpenTelemetry's SDK, over OTLP/HTTP. Only the thread of `tracing` imports this.

The SDK reads its own variables, such as those for headers and sampling. Nothing is registered
globally, so a program that embeds the server keeps its own tracer provider.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from launcher.lifecycle.spans import TraceSpan
from launcher.version import __version__
from server.errors import LaunchError

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.5
_WARNING_INTERVAL_SECONDS = 300


class OtlpSender:
    def __init__(self, endpoint: str | None) -> None:
        if endpoint is None:
            _check_protocol()
        elif urlsplit(endpoint).path in ("", "/"):
            endpoint = endpoint.removesuffix("/") + "/v1/traces"
        self._stop_waiting = threading.Event()  # set by a finished flush or by a failing collector
        self._warnings = _SdkWarnings(self._stop_waiting)
        logging.getLogger("opentelemetry").addHandler(self._warnings)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        exporter = _Exporter(endpoint, self._stop_waiting)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("launch-server", __version__)

    def send(self, span: TraceSpan, parent: Context | None = None) -> None:
        """Queue a span and its children in the SDK, which sends them in batches."""
        if parent is None:
            parent = TraceContextTextMapPropagator().extract(span.headers or {}, Context())
        kind = SpanKind.INTERNAL if span.headers is None else SpanKind.SERVER
        given = {**span.attributes, "error.type": span.error}
        attributes = {name: value for name, value in given.items() if value is not None}
        started = self._tracer.start_span(
            span.name, parent, kind, attributes, start_time=int(span.start * 1e9)
        )
        if span.error:
            started.set_status(StatusCode.ERROR)
        for child in span.children:
            self.send(child, set_span_in_context(started, parent))
        started.end(int(span.end * 1e9))

    def flush(self) -> None:
        """Send what is left, and end the SDK's thread. This blocks while the SDK retries."""
        self._provider.shutdown()
        logging.getLogger("opentelemetry").removeHandler(self._warnings)
        self._stop_waiting.set()

    def wait_for_flush(self) -> None:
        """Wait briefly for another thread's `flush`, but not for a collector that is failing."""
        self._stop_waiting.wait(_FLUSH_SECONDS)


class _Exporter(OTLPSpanExporter):
    """Clears `is_failing` once the collector takes a batch again."""

    def __init__(self, endpoint: str | None, is_failing: threading.Event) -> None:
        super().__init__(endpoint)
        self._is_failing = is_failing

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        if result is SpanExportResult.SUCCESS:
            self._is_failing.clear()
        return result


class _SdkWarnings(logging.Handler):
    """Passes a few of the SDK's warnings to the server's log. The SDK warns at every retry."""

    def __init__(self, is_failing: threading.Event) -> None:
        super().__init__(logging.WARNING)
        self._is_failing = is_failing
        self._warn_after = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        # Other warnings may quote a client's `tracestate`, or a header's secret.
        if not record.name.startswith(("opentelemetry.exporter", "opentelemetry.sdk")):
            return
        if (now := time.monotonic()) >= self._warn_after:
            self._warn_after = now + _WARNING_INTERVAL_SECONDS
            logger.warning("Traces may be lost: %s", record.getMessage())
        if record.name.startswith("opentelemetry.exporter"):
            self._is_failing.set()


def _check_protocol() -> None:
    for name in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(name, "").strip():
            if protocol == "http/protobuf":
                return
            raise LaunchError(
                f"{name} is {protocol}, and only http/protobuf is supported. Give the collector's "
                "HTTP port, which is usually 4318, in --otlp-traces-endpoint."
            )


def _resource() -> Resource:
    """Describe this server. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES take precedence."""
    defaults = {
        "service.name": "launch-server",
        "service.version": __version__,
        "host.name": socket.gethostname(),
    }
    return Resource.create(defaults).merge(OTELResourceDetector().detect())

"""Collects the traces of a server. The wiring imports this only if traces were asked for.

The event loop only queues plain data, with the times at which things happened. A thread imports
the SDK after the start, and passes the queue to it.
"""

import asyncio
import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from queue import Full, Queue
from typing import TYPE_CHECKING

from launcher.lifecycle.model import Model
from launcher.lifecycle.model_set import ModelSet
from launcher.lifecycle.spans import TraceSpan, operation_span, request_span
from launcher.tasks.orchestrator import in_thread, wait_for_first
from launcher.tasks.timeline import Operation, Span
from server.http.access_log import RequestRecord
from server.http.asgi import Scope, header
from server.http.routes import route_pattern

if TYPE_CHECKING:
    from launcher.lifecycle.otlp import OtlpSender

logger = logging.getLogger(__name__)

_BACKLOG_TRACES = 2048
_QUIET_SECONDS = 1.0  # The first requests come just after ready.
_BUSY_SECONDS = 10.0  # The SDK is imported after this time even if the server is never idle.
_IMPORT_SECONDS = 5.0  # An exit waits this long for the SDK's import.


class Tracer:
    """Invariant: no method but `close` waits for the SDK or the collector."""

    def __init__(self, endpoint: str | None) -> None:
        """Without an `endpoint`, the SDK takes it from its variables."""
        self._endpoint = endpoint
        self._queue: Queue[TraceSpan | None] = Queue(_BACKLOG_TRACES)  # None ends the thread.
        self._thread = threading.Thread(target=self._send_queue, name="traces", daemon=True)
        self._sender: OtlpSender | None = None
        self._has_imported = threading.Event()
        self._has_traced_start = False

    def watch(self, models: ModelSet) -> None:
        """Trace every operation on these models, such as a load or an update."""
        for model in models.models.values():
            model.timeline.on_operation_end = partial(self._trace_operation, model)

    def trace_start(self, models: ModelSet) -> None:
        """Trace the start, which has either just finished or been cut short."""
        self._has_traced_start, timeline = True, models.timeline
        phases = [span for span in timeline.spans() if span.operation is Operation.START]
        attributes = {
            "launch_server.model": next(iter(models.models)),
            "launch_server.mode": models.report()["mode"],
            "launch_server.critical_path": " ".join(s.name for s in timeline.critical_path()),
        }
        span = operation_span("start", timeline, 0, phases, attributes)
        self._add(span._replace(error="failed" if models.failure.done() else None))

    def trace_request(self, record: RequestRecord, scope: Scope) -> None:
        method, route = scope["method"], route_pattern(scope["path"])
        attributes = {
            "http.request.method": method,
            "http.route": route,  # The path itself is the client's text.
            "http.response.status_code": record.status,
            "url.scheme": scope["scheme"],
        }
        name = f"{method} {route}" if route else method
        self._add(request_span(record, name, attributes, _trace_headers(scope)))

    def trace_call(self, record: RequestRecord, name: str) -> None:
        self._add(request_span(record, name, {}, None))

    async def send_when_idle(self, models: ModelSet) -> None:
        await asyncio.sleep(_QUIET_SECONDS)
        await wait_for_first(models.cache.wait_until_idle(), asyncio.sleep(_BUSY_SECONDS))
        self._thread.start()

    async def close(self, models: ModelSet) -> None:
        """Send the last traces, if the collector takes them at once."""
        if not self._has_traced_start:
            self.trace_start(models)
        if self._thread.ident is None:
            self._thread.start()
        await in_thread(self._finish)

    def _trace_operation(self, model: Model, operation: Operation, phases: Sequence[Span]) -> None:
        starts = [phase.start for phase in phases if phase.start is not None]
        if starts and operation is not Operation.START:  # The start is two graphs, but one trace.
            name, attributes = operation.name.lower(), {"launch_server.model": model.name}
            span = operation_span(name, model.timeline, min(starts), phases, attributes)
            has_failed = any(phase.state == "failed" for phase in phases)
            self._add(span._replace(error="failed" if has_failed else None))

    def _add(self, span: TraceSpan) -> None:
        with suppress(Full):
            self._queue.put_nowait(span)

    def _send_queue(self) -> None:
        try:
            sender = import_module("launcher.lifecycle.otlp").OtlpSender(self._endpoint)
            self._sender = sender
        except Exception as error:  # The SDK raises many kinds for a bad OTEL_* variable.
            logger.warning("No traces will be sent: %s", error)
            return
        finally:
            self._has_imported.set()
        while (span := self._queue.get()) is not None:
            sender.send(span)
        sender.flush()

    def _finish(self) -> None:
        if self._has_imported.wait(_IMPORT_SECONDS) and self._sender is not None:
            self._queue.put(None)
            self._sender.wait_for_flush()


def _trace_headers(scope: Scope) -> Mapping[str, str]:
    values = {name: header(scope, name.encode()) for name in ("traceparent", "tracestate")}
    return {name: value.decode("latin-1") for name, value in values.items() if value}

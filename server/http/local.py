"""Calls the route handlers for `Engine` and `run-batch`, with no socket and without FastAPI."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from server.errors import LaunchError, RequestError
from server.frontend.lifecycle import Lifecycle
from server.http.access_log import RequestRecord, RequestTracer
from server.http.bodies.replies import to_json
from server.http.context import ServerContext
from server.http.errors import EXPECTED_ERRORS, ApiError, ErrorDetail, to_api_error
from server.http.options import HttpOptions
from server.http.routes import ROUTES, Handler, get_handler, import_handler

logger = logging.getLogger(__name__)

_Parameters = Mapping[str, object]


class LocalClient:
    """Raises `RequestError` if a request is at fault, and `LaunchError` if the server is."""

    def __init__(
        self, lifecycle: Lifecycle, options: HttpOptions, tracer: RequestTracer | None = None
    ) -> None:
        # `run_all` limits its own concurrency, so the queue needs no bound.
        self.context = ServerContext(lifecycle, options, max_sequences=sys.maxsize, tracer=tracer)

    def load_app(self) -> None:
        """Import the handler that most calls use. This blocks, so call it on a worker thread."""
        import_handler(ROUTES["/generate"])

    def check_keywords(self, path: str, keywords: Iterable[str]) -> None:
        """Refuse a keyword that the route would ignore, since in a script it is a mistake."""
        schema = import_handler(ROUTES[path]).body_schema
        assert schema is not None
        for keyword in keywords:
            if keyword not in schema.model_fields and keyword not in schema.unsupported:
                hint = " Sampling settings go in sampling_params." if path == "/generate" else ""
                raise RequestError(f"There is no parameter {keyword}.{hint}")

    async def call(self, path: str, body: _Parameters) -> Any:
        """Return the route's reply as dicts and lists. Cancelling the call aborts its requests."""
        return await self.call_handler(await get_handler(ROUTES[path]), body)

    async def call_handler(self, handler: Handler, body: _Parameters) -> Any:
        try:
            return await self._run_handler(handler, body)
        except EXPECTED_ERRORS as cause:
            is_bad_request = to_api_error(cause).status < 500
            raise (RequestError if is_bad_request else LaunchError)(str(cause)) from None

    async def respond(self, path: str, body: bytes) -> tuple[int, bytes, ErrorDetail | None]:
        """Return the status and the JSON that a server would send, and the error if it is one."""
        try:
            return (
                200,
                bytes(await self._reply_as_json(await get_handler(ROUTES[path]), body)),
                None,
            )
        except Exception as cause:
            if not isinstance(cause, EXPECTED_ERRORS):
                logger.exception("A request to %s failed", path)
            error = to_api_error(cause)
            return error.status, msgspec.json.encode(error.reply_for(path, None)), error.reply.error

    async def call_batch(
        self, path: str, bodies: Iterable[_Parameters], replies: dict[int, Any], return_errors: bool
    ) -> None:
        """Fill `replies` by index, running enough calls at once to keep the engine's batch full.

        The first error cancels the remaining calls. With `return_errors`, a prompt's error is
        stored as its reply instead.
        """
        await self.run_all(
            self._store_reply(path, body, index, replies, return_errors)
            for index, body in enumerate(bodies)
        )

    async def run_all(self, calls: Iterator[Coroutine[Any, Any, None]]) -> None:
        """Take each call only when there is room for it. The first exception cancels the rest."""
        running = self.context.options.max_running_requests
        queued = min(running, self.context.options.max_queued_requests)
        in_flight = asyncio.Semaphore(running + queued)
        try:
            async with asyncio.TaskGroup() as tasks:
                while await in_flight.acquire() and (call := next(calls, None)):
                    tasks.create_task(call).add_done_callback(lambda _: in_flight.release())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _store_reply(
        self, path: str, body: _Parameters, index: int, replies: dict[int, Any], return_errors: bool
    ) -> None:
        try:
            replies[index] = await self._run_handler(await get_handler(ROUTES[path]), body)
        except EXPECTED_ERRORS as cause:
            if to_api_error(cause).status == 503:  # The server is at fault, not this prompt.
                raise LaunchError(str(cause)) from None
            error = RequestError(f"Prompt {index}: {cause}")
            error.index = index
            if not return_errors:
                error.replies = replies
                raise error from None
            replies[index] = error

    async def _run_handler(self, handler: Handler, body: _Parameters) -> Any:
        # The body goes through JSON so that it gets the same types and limits as over HTTP.
        try:
            # msgspec would turn a NaN into null. `json` keeps it, and the handler refuses it.
            content = json.dumps(body, default=_to_builtin).encode()
        except (TypeError, ValueError) as error:
            raise ApiError(400, f"{error}.") from None
        return msgspec.json.decode(await self._reply_as_json(handler, content))

    async def _reply_as_json(self, handler: Handler, body: bytes) -> bytearray:
        if (tracer := self.context.tracer) is None:
            return await to_json(await handler(self.context, body, {}, has_admin_key=True))
        record = RequestRecord()
        try:
            return await to_json(await handler(self.context, body, {}, has_admin_key=True), record)
        except Exception as cause:
            record.note_error(to_api_error(cause))
            raise
        finally:
            tracer.trace_call(record, handler.function.__name__)


def _to_builtin(value: Any) -> object:
    """Convert a path, or an array or number of NumPy or torch, to a type that JSON has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be a parameter")

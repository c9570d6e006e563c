"""Calls the routes from this process, with no socket. Importing this does not import FastAPI."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle
from server.http.access_log import RequestRecord
from server.http.asgi import App, Message, Scope, replay
from server.http.options import HttpOptions
from server.http.probes import HttpCounts, Probes

Body = Mapping[str, object]


class RefusedError(Exception):
    """A route answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.index = 0  # of the body, in `post_each`


class LocalClient:
    _app: App

    def __init__(self, lifecycle: Lifecycle, options: HttpOptions) -> None:
        self._lifecycle, self._options = lifecycle, options
        # `post_each` bounds its own requests, so no caller is told that the queue is full.
        self._frontends = Frontends(lifecycle, sys.maxsize, options.other_model_names)

    def load_app(self) -> None:
        """Blocks, so call it on a worker thread."""
        from server.http.app import build_app

        probes = Probes(self._lifecycle, self._options, self._frontends, HttpCounts())
        self._app = build_app(self._options, self._frontends, probes)

    async def post(self, path: str, body: Body) -> Any:
        """The route's reply. Cancelling this is like a client hanging up."""
        try:
            # Unlike msgspec, this keeps a NaN for the route to refuse, and does not make it null.
            content = json.dumps(body, default=_to_json).encode()
        except (TypeError, ValueError) as error:
            raise RefusedError(400, f"{error}.") from None
        status, reply = 0, bytearray()

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            reply.extend(message.get("body", b""))

        scope: Scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        scope["raw_path"], scope["headers"] = path.encode(), []
        scope["record"] = RequestRecord(scope)
        await self._app(scope, replay(content), send)
        decoded = msgspec.json.decode(reply)
        if status != 200:
            raise RefusedError(status, decoded["error"]["message"])
        return decoded

    async def post_each(
        self, path: str, bodies: Iterable[Body], on_reply: Callable[[int, Any], None]
    ) -> None:
        """Keeps enough of them under way to fill the batch. The first refusal cancels the rest."""
        running = self._options.max_running_requests
        places = asyncio.Semaphore(running + min(running, self._options.max_queued_requests))

        async def post(index: int, body: Body) -> None:
            try:
                on_reply(index, await self.post(path, body))
            except RefusedError as refusal:
                refusal.index = index
                raise
            places.release()

        try:
            async with asyncio.TaskGroup() as tasks:
                for index, body in enumerate(bodies):
                    await places.acquire()
                    tasks.create_task(post(index, body))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _to_json(value: Any) -> object:
    """For paths, and for the arrays and numbers of NumPy and torch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be a parameter")

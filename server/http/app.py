"""The FastAPI app: every route but the probes."""

import asyncio
import functools
import threading
import weakref
from importlib import import_module

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from server.frontend.frontends import Frontends
from server.http.access_log import RequestRecord
from server.http.asgi import App, Message, Receive, Scope, Send, replay
from server.http.auth import ADAPTER_PATHS
from server.http.bodies.responses import JsonResponse
from server.http.bodies.validation import JsonRoute
from server.http.errors import EXPECTED_ERRORS, ApiError, to_api_error
from server.http.openapi import build_document
from server.http.options import HttpOptions
from server.http.probes import Probes
from server.http.routes import admin, chat, completions, generate, info

# The modules whose routes wait for their first use, each with the starts of its paths.
_LATE_ROUTES = {
    "server.http.routes.conversations.responses_route": ("/v1/responses",),
    "server.http.routes.conversations.messages_route": ("/v1/messages",),
    "server.http.routes.pooling.embeddings": ("/v1/embeddings", "/encode"),
    "server.http.routes.pooling.rerank": ("/v1/rerank", "/v2/rerank"),
    "server.http.routes.adapters": ADAPTER_PATHS,
}


def build_app(options: HttpOptions, frontends: Frontends, probes: Probes) -> App:
    """Call this off the event loop, and keep `frontends` while the app is in use."""
    # FastAPI caches endpoints for ever. They must not keep an ended server's tokenizer and threads.
    frontends = weakref.proxy(frontends)
    app = FastAPI(
        title="launch-server",
        version=options.version,
        description="SGLang's, OpenAI's and Anthropic's APIs, for Llama and Qwen models.",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys(
            (*EXPECTED_ERRORS, HTTPException, Exception), _error_response
        ),
    )
    app.openapi = functools.cache(lambda: build_document(app, probes))  # type: ignore[method-assign]
    app.router.route_class = JsonRoute
    generate.add_routes(app.router, frontends, incremental=options.incremental_streaming_output)
    completions.add_routes(app.router, frontends)
    chat.add_routes(app.router, frontends)
    info.add_routes(app.router, frontends, options)
    admin.add_routes(app.router, frontends)
    asyncio.run(_warm_up(app))
    return _WithLateRoutes(app, frontends)


class _WithLateRoutes:
    """Models and routes take time to build, so the less used ones wait for their first use."""

    def __init__(self, app: FastAPI, frontends: Frontends) -> None:
        self._app = app
        self._frontends = frontends
        self._lock = threading.Lock()
        self._missing = dict(_LATE_ROUTES)  # replaced, never changed: a thread adds the routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for module, paths in self._missing.items():
            if scope["path"].startswith(paths):
                await asyncio.to_thread(self._add_routes, module)
        if scope["path"] == "/openapi.json":
            await asyncio.to_thread(self._build_document)
        await self._app(scope, receive, send)

    def _add_routes(self, module: str) -> None:
        with self._lock:
            if module in self._missing:
                import_module(module).add_routes(self._app.router, self._frontends)
                self._missing = {name: at for name, at in self._missing.items() if name != module}

    def _build_document(self) -> None:
        for module in _LATE_ROUTES:
            self._add_routes(module)
        self._app.openapi()


async def _error_response(request: Request, cause: Exception) -> Response:
    scope, record = request.scope, request.scope["record"]
    if isinstance(cause, HTTPException):
        route = f"{scope['method']} {scope['raw_path'][:200].decode('ascii')}"
        is_routing = cause.status_code in (404, 405)
        message = f"There is no route {route}. /docs lists them." if is_routing else cause.detail
        error = ApiError(cause.status_code, message)
        error.headers.update(cause.headers or {})
    else:
        error = to_api_error(cause)
    record.note_error(error)
    return JsonResponse(error.reply_for(scope["path"], record.id), error.status, error.headers)


async def _warm_up(app: App) -> None:
    """FastAPI builds its middleware and reads the endpoint's source on the first request.

    Spare the first client that, with a request that is refused before it needs the model.
    """

    async def discard(message: Message) -> None:
        pass

    scope: Scope = {"type": "http", "method": "POST", "path": "/generate", "query_string": b""}
    scope["headers"] = []
    scope["record"] = RequestRecord(scope)
    await app(scope, replay(b"{}"), discard)

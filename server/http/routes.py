"""The route table, read by the gateway, the key check, the app, the OpenAPI document and `Engine`.

The table names each handler as text, so that a start imports only the handlers that its first
requests need. This is the only place that imports a handler's module.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from server.http.context import ServerContext

if TYPE_CHECKING:
    from server.http.bodies.schemas import Body


class Access(Enum):
    PROBE = auto()  # No key. The gateway answers it without the app, and does not log it.
    PUBLIC = auto()  # No key, because a browser cannot send one until it has the page.
    API = auto()  # --api-key, if the server has one.
    API_OR_ADMIN = auto()  # As `API`, but the admin key is accepted too, and may allow more.
    ADMIN = auto()  # --admin-api-key, or none with --enable-admin-routes. Otherwise it is off.


class Route(NamedTuple):
    """The OpenAPI document lists only the first method and the first path."""

    methods: str  # separated by spaces
    paths: str  # separated by spaces; the later ones are other servers' names for the route
    handler: str  # MODULE.FUNCTION, inside `server.http`
    access: Access = Access.API
    lazy: bool = False  # If True, an idle server does not import the handler in advance.


# fmt: off
ROUTES_BY_SECTION = {
    "Generate": (
        Route("POST", "/generate", "protocols.generate.generate"),
    ),
    "OpenAI": (
        Route("POST", "/v1/completions", "protocols.completions.completions"),
        Route("POST", "/v1/chat/completions", "protocols.chat.chat_completions"),
        Route("POST", "/v1/responses", "protocols.responses.responses", lazy=True),
        Route("POST", "/v1/responses/input_tokens", "protocols.responses.input_tokens", lazy=True),
        Route("GET", "/v1/models", "protocols.info.list_models"),
    ),
    "Anthropic": (
        Route("POST", "/v1/messages", "protocols.messages.messages", lazy=True),
        Route("POST", "/v1/messages/count_tokens", "protocols.messages.count_tokens", lazy=True),
    ),
    "Embeddings": (
        Route("POST", "/v1/embeddings", "protocols.embeddings.embeddings", lazy=True),
        Route("POST", "/encode", "protocols.embeddings.encode", lazy=True),
        Route("POST", "/v1/rerank", "protocols.rerank.rerank", lazy=True),
        Route("POST", "/v2/rerank", "protocols.rerank.rerank_v2", lazy=True),
        Route("POST", "/rerank", "protocols.rerank.rerank_vllm", lazy=True),
    ),
    "Information": (
        Route("GET", "/model_info /get_model_info", "protocols.info.model_info"),
        Route("GET", "/server_info /get_server_info", "protocols.info.server_info"),
        Route("GET", "/get_load", "protocols.load.get_load", lazy=True),
        Route("GET", "/v1/loads", "protocols.load.list_loads", lazy=True),
        Route("POST", "/tokenize", "protocols.info.tokenize"),
        Route("POST", "/detokenize", "protocols.info.detokenize"),
    ),
    "Control": (
        Route("POST", "/abort_request", "protocols.admin.abort_request", Access.API_OR_ADMIN),
        Route("POST GET", "/flush_cache", "protocols.admin.flush_cache"),
    ),
    "Admin": (
        Route("POST", "/update_weights_from_disk",
              "protocols.admin.update_weights_from_disk", Access.ADMIN),
        Route("POST", "/release_memory_occupation",
              "protocols.admin.release_memory_occupation", Access.ADMIN),
        Route("POST", "/resume_memory_occupation",
              "protocols.admin.resume_memory_occupation", Access.ADMIN),
        Route("POST", "/load_lora_adapter /v1/load_lora_adapter",
              "protocols.adapters.load_lora_adapter", Access.ADMIN, lazy=True),
        Route("POST", "/unload_lora_adapter /v1/unload_lora_adapter",
              "protocols.adapters.unload_lora_adapter", Access.ADMIN, lazy=True),
    ),
    "Training": (
        Route("POST", "/pause_generation",
              "protocols.training.pause_generation", Access.ADMIN, lazy=True),
        Route("POST", "/continue_generation",
              "protocols.training.continue_generation", Access.ADMIN, lazy=True),
        Route("POST", "/init_weights_update_group",
              "protocols.training.init_weights_update_group", Access.ADMIN, lazy=True),
        Route("POST", "/update_weights_from_distributed",
              "protocols.training.update_weights_from_distributed", Access.ADMIN, lazy=True),
        Route("POST", "/destroy_weights_update_group",
              "protocols.training.destroy_weights_update_group", Access.ADMIN, lazy=True),
        Route("GET", "/get_weight_version",
              "protocols.training.get_weight_version", Access.API_OR_ADMIN, lazy=True),
    ),
    "Probes": (
        Route("GET", "/livez", "probes.live", Access.PROBE),
        Route("GET", "/readyz", "probes.ready", Access.PROBE),
        Route("GET", "/ready", "probes.ready", Access.PROBE),
        Route("GET", "/health", "probes.ready", Access.PROBE),
        Route("GET", "/health_generate", "probes.health_generate", Access.PROBE),
        Route("GET", "/startup", "probes.startup", Access.PROBE),
        Route("GET", "/metrics", "metrics.metrics", Access.PROBE, lazy=True),
    ),
    None: (  # Left out of the OpenAPI document.
        Route("GET", "/v1/models/{name:path}", "protocols.info.retrieve_model"),
        Route("POST", "/update_weights_from_tensor",
              "protocols.training.update_weights_from_tensor", Access.ADMIN, lazy=True),
        Route("GET", "/openapi.json", "openapi.document", Access.PUBLIC, lazy=True),
        Route("GET", "/docs", "openapi.swagger_page", Access.PUBLIC, lazy=True),
    ),
}
# fmt: on
ROUTES = {
    path: route
    for section in ROUTES_BY_SECTION.values()
    for route in section
    for path in route.paths.split()
}
PROBES = {path: route for path, route in ROUTES.items() if route.access is Access.PROBE}
APP_ROUTES = {path: route for path, route in ROUTES.items() if path not in PROBES}


def route_pattern(path: str) -> str | None:
    """Return the table's entry for a request's path, or None if it has none."""
    if path in ROUTES:
        return path
    return "/v1/models/{name:path}" if path.startswith("/v1/models/") else None


class Handler:
    """A route's function, with the arguments that its annotations ask for.

    The function takes the `ServerContext` first. An argument named `request` gets the validated
    body, and `has_admin_key` says whether the client sent that key. Any other gets the path or
    query parameter of its name. The function returns a value to send as JSON, a `TextReply` or a
    `PendingReply`, and raises to send an error.
    """

    def __init__(self, function: Callable[..., Awaitable[object]]) -> None:
        annotations = function.__annotations__
        self.function = function
        self.body_schema: type[Body] | None = annotations.get("request")
        self._parameter_names = annotations.keys() - {"context", "request", "return"}

    async def __call__(
        self,
        context: ServerContext,
        body: bytes,
        parameters: Mapping[str, str],
        *,
        has_admin_key: bool,
    ) -> object:
        values: dict[str, Any] = {**parameters, "has_admin_key": has_admin_key}
        arguments = {name: values[name] for name in self._parameter_names if name in values}
        if self.body_schema is not None:
            arguments["request"] = await self.body_schema.from_json(body or b"{}")
        return await self.function(context, **arguments)


_handlers: dict[Route, Handler] = {}


def import_handler(route: Route) -> Handler:
    if route not in _handlers:
        module, _, function = route.handler.rpartition(".")
        _handlers[route] = Handler(getattr(import_module(f"server.http.{module}"), function))
    return _handlers[route]


def is_imported(route: Route) -> bool:
    return route in _handlers


def import_handlers(routes: Mapping[str, Route]) -> None:
    for route in routes.values():
        if not route.lazy:
            import_handler(route)


async def get_handler(route: Route) -> Handler:
    """Return the route's handler. A first import runs on a thread, to keep the event loop free."""
    return _handlers.get(route) or await asyncio.to_thread(import_handler, route)

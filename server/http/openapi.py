"""The handlers of /openapi.json and /docs. The document is built at its first request.

FastAPI describes each route's request. It cannot read msgspec's types, so the replies are
described here, from each handler's return annotation.
"""

import asyncio
import functools
from types import MethodType, NoneType
from typing import Any, get_args, get_origin

import msgspec
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from server.http.asgi import TextReply
from server.http.bodies.replies import PendingReply
from server.http.context import ServerContext
from server.http.errors import AnthropicErrorReply, ErrorReply, is_anthropic
from server.http.routes import ROUTES, ROUTES_BY_SECTION, Access, Route, import_handler

_Schema = dict[str, Any]
_JSON = "application/json"
_SECURITY: dict[Access, list[_Schema]] = {
    Access.PROBE: [],
    Access.API: [{"key": []}, {}],  # The empty entry makes the key optional.
    Access.API_OR_ADMIN: [{"key": []}, {}],
    Access.ADMIN: [{"key": []}],
}


async def document(context: ServerContext) -> _Schema:
    spec = await asyncio.to_thread(_build_document, context.options.version)
    root_path = context.options.root_path
    return spec | {"servers": [{"url": root_path}]} if root_path else spec


async def swagger_page(context: ServerContext) -> TextReply:
    url = f"{context.options.root_path}/openapi.json"
    page = get_swagger_ui_html(openapi_url=url, title="launch-server - Swagger UI")
    return TextReply(bytes(page.body), "text/html; charset=utf-8")


@functools.cache
def _build_document(version: str) -> _Schema:
    description = "SGLang's, OpenAI's and Anthropic's APIs, for Llama and Qwen models."
    routes = [
        _describe_request(route, section)
        for section, members in ROUTES_BY_SECTION.items()
        for route in members
        if section is not None
    ]
    spec = get_openapi(
        title="launch-server", version=version, description=description, routes=routes
    )
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schemas = spec["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    for path, operations in spec["paths"].items():
        (operation,) = operations.values()
        operation["responses"] = _describe_replies(path, schemas)
        operation["security"] = _SECURITY[ROUTES[path].access]
        # FastAPI takes the handler's `has_admin_key` argument for a query parameter.
        parameters = operation.pop("parameters", [])
        if parameters := [item for item in parameters if item["name"] != "has_admin_key"]:
            operation["parameters"] = parameters
    return spec


def _describe_request(route: Route, section: str) -> APIRoute:
    # Binding the first argument hides `context` from FastAPI. The endpoint is never called.
    endpoint = MethodType(import_handler(route).function, ServerContext)
    path, methods = route.paths.split()[0], route.methods.split()[:1]
    return APIRoute(path, endpoint, methods=methods, tags=[section], response_model=None)


def _describe_replies(path: str, schemas: _Schema) -> _Schema:
    error = AnthropicErrorReply if is_anthropic(path) else ErrorReply
    reply: object = import_handler(ROUTES[path]).function.__annotations__["return"]
    body, event = get_args(reply) if get_origin(reply) is PendingReply else (reply, NoneType)
    if body is TextReply:
        content = {"text/plain": {"schema": {"type": "string"}}}
    else:
        content = {_JSON: {"schema": _schema(body, schemas)}}
    if event is not NoneType:
        data: _Schema = {"anyOf": [_schema(event, schemas), _schema(error, schemas)]}
        content["text/event-stream"] = {"schema": {"type": "string"}, "x-data": data}
    error_content = {_JSON: {"schema": _schema(error, schemas)}}
    return {
        "200": {"description": "Success.", "content": content},
        "default": {"description": "An error.", "content": error_content},
    }


def _schema(reply_type: object, schemas: _Schema) -> _Schema:
    """Return the JSON schema of a type, and put the structs that it uses in `schemas`."""
    (schema,), structs = msgspec.json.schema_components(
        [reply_type], ref_template="#/components/schemas/{name}"
    )
    schemas.update(structs)
    return schema

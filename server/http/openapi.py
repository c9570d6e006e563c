"""The OpenAPI document, built when it is first asked for.

FastAPI describes the requests. The replies are msgspec's types, which it cannot read, so a route
only names them, and their schemas are made here.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from server.frontend.lifecycle import StartupReport
from server.http.auth import ADMIN_PATHS
from server.http.errors import AnthropicErrorReply, ErrorReply, is_anthropic
from server.http.probes import Probes

_Endpoint = TypeVar("_Endpoint")
_Schema = dict[str, Any]
_JSON = "application/json"


def replies(*bodies: object, event: object = None) -> Callable[[_Endpoint], _Endpoint]:
    """Notes on an endpoint the types of its JSON body and, if it can stream, of its events."""

    def note(endpoint: _Endpoint) -> _Endpoint:
        vars(endpoint).update(reply_bodies=bodies, reply_event=event)
        return endpoint

    return note


def build_document(app: FastAPI, probes: Probes) -> _Schema:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)

    def schema(*kinds: object) -> _Schema:
        options, named = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        components["schemas"].update(named)
        return {"schema": options[0] if len(options) == 1 else {"anyOf": list(options)}}

    def responses(content: _Schema, error: type = ErrorReply) -> _Schema:
        return {
            "200": {"description": "Success.", "content": content},
            "default": {"description": "An error.", "content": {_JSON: schema(error)}},
        }

    for route in app.routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            noted = vars(route.endpoint)
            error = AnthropicErrorReply if is_anthropic(route.path) else ErrorReply
            content = {_JSON: schema(*noted["reply_bodies"])}
            if noted["reply_event"] is not None:
                event = schema(noted["reply_event"], error)["schema"]
                content["text/event-stream"] = {"schema": {"type": "string"}, "x-data": event}
            for operation in document["paths"][route.path].values():
                operation["responses"] = responses(content, error)
                optional: list[_Schema] = [] if route.path in ADMIN_PATHS else [{}]
                operation["security"] = [{"key": []}, *optional]

    for path, handler in probes.routes.items():
        content = {_JSON: schema(StartupReport if path == "/startup" else dict[str, str])}
        if path == "/metrics":
            content = {"text/plain": schema(str)}
        operation = {"summary": handler.__doc__, "tags": ["Probes"]}
        document["paths"][path] = {"get": operation | {"responses": responses(content)}}
    return document

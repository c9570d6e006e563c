"""The FastAPI app. The gateway passes it every request that is not a probe."""

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from server.http.asgi import App, Receive, Scope, Send
from server.http.auth import has_admin_key
from server.http.bodies.replies import send_reply
from server.http.context import ServerContext
from server.http.errors import EXPECTED_ERRORS, ApiError, to_api_error
from server.http.routes import APP_ROUTES, Route, get_handler


def build_app(context: ServerContext) -> App:
    """Build the app, without importing any handler."""
    app = FastAPI(
        openapi_url=None,  # The document is a route of the table, like any other.
        redirect_slashes=False,
        # FastAPI's own spans and logs would hold paths, queries and the messages of errors.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (*EXPECTED_ERRORS, HTTPException, Exception), _error_response
        ),
    )
    for path, route in APP_ROUTES.items():
        app.router.add_route(path, _Endpoint(route, context), route.methods.split())  # type: ignore[arg-type]
    app.middleware_stack = app.build_middleware_stack()  # Otherwise the first request builds it.
    return app


class _Endpoint:
    """The ASGI endpoint of one route.

    FastAPI's own endpoints would validate a large body on the event loop, need a Content-Type
    header that `curl -d` does not send, and import every handler before the first request.
    """

    def __init__(self, route: Route, context: ServerContext) -> None:
        self._route = route
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        parameters = {**request.query_params, **request.path_params}
        handler = await get_handler(self._route)
        body, is_admin = await request.body(), has_admin_key(scope, self._context.options)
        reply = await handler(self._context, body, parameters, has_admin_key=is_admin)
        await send_reply(reply, scope["record"], send)


async def _error_response(request: Request, cause: Exception) -> Response:
    scope, record = request.scope, request.scope["record"]
    if isinstance(cause, HTTPException):  # Only the router raises one, with 404 or 405.
        route = f"{scope['method']} {scope['raw_path'][:200].decode('ascii')}"
        message = f"There is no route {route}. /docs lists the routes."
        if allowed := (cause.headers or {}).get("Allow"):
            message = f"There is no route {route}. That path takes {allowed}."
        error = ApiError(cause.status_code, message, headers=cause.headers)
    else:
        error = to_api_error(cause)
    record.note_error(error)
    body = msgspec.json.encode(error.reply_for(scope["path"], record.id))
    return Response(body, error.status, error.headers, "application/json")

"""The key check. The gateway runs it before it reads the body, so a refusal costs little."""

import hmac
import os

from server.http.asgi import Scope, header
from server.http.errors import ApiError
from server.http.options import HttpOptions
from server.http.routes import ROUTES, Access


def authorize(scope: Scope, options: HttpOptions) -> None:
    # The router's patterns end in `$`, so they also match a path with a trailing newline.
    route = ROUTES.get(scope["path"].removesuffix("\n"))
    access = route.access if route else Access.API
    if access is Access.ADMIN:
        if options.admin_api_key is None:
            raise ApiError(403, "This route is off. Start the server with --admin-api-key.")
        _check_key(scope, options.admin_api_key, "admin key")
    elif access is Access.API and options.api_key is not None:
        _check_key(scope, options.api_key, "API key")


def _check_key(scope: Scope, key: str, name: str) -> None:
    scheme, _, token = header(scope, b"authorization").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", header(scope, b"x-api-key"))
    expected = os.fsencode(key).strip()  # A Kubernetes Secret made from a file ends in a newline.
    if not any(value and hmac.compare_digest(value.strip(), expected) for value in offered):
        raise ApiError(
            401, f"The {name} is missing or wrong: send `Authorization: Bearer KEY` or `x-api-key`."
        )

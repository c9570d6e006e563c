"""The key check. The gateway runs it before it reads the body, so a refusal costs little."""

import hmac
import os

from server.http.asgi import Scope, header
from server.http.errors import ApiError
from server.http.options import HttpOptions
from server.http.routes import ROUTES, Access


def authorize(scope: Scope, options: HttpOptions) -> None:
    if options.tls and options.tls.ca_certs and not scope["has_client_certificate"]:
        raise ApiError(403, "This server requires a client certificate.")
    # The router's patterns end in `$`, so they also match a path with a trailing newline.
    route = ROUTES.get(scope["path"].removesuffix("\n"))
    access = route.access if route else Access.API
    if access is Access.ADMIN and options.enable_admin_routes:
        # Any web page can make a browser POST to localhost. Only browsers send this header.
        if header(scope, b"origin"):
            raise ApiError(403, "A browser can call this route only with --admin-api-key.")
    elif access is Access.ADMIN:
        if options.admin_api_key is None:
            remedy = "Start the server with --admin-api-key or --enable-admin-routes."
            raise ApiError(403, f"This route is off. {remedy}")
        if not has_admin_key(scope, options):
            raise _wrong_key("admin key")
    elif access is Access.API_OR_ADMIN and has_admin_key(scope, options):
        return
    elif access in (Access.API, Access.API_OR_ADMIN) and not _has_api_key(scope, options):
        raise _wrong_key("API key")


def has_admin_key(scope: Scope, options: HttpOptions) -> bool:
    return options.admin_api_key is not None and _has_key(scope, options.admin_api_key)


def _has_api_key(scope: Scope, options: HttpOptions) -> bool:
    return options.api_key is None or _has_key(scope, options.api_key)


def _has_key(scope: Scope, key: str) -> bool:
    scheme, _, token = header(scope, b"authorization").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", header(scope, b"x-api-key"))
    expected = os.fsencode(key).strip()  # A Kubernetes Secret made from a file ends in a newline.
    return any(value and hmac.compare_digest(value.strip(), expected) for value in offered)


def _wrong_key(name: str) -> ApiError:
    return ApiError(
        401, f"The {name} is missing or wrong: send `Authorization: Bearer KEY` or `x-api-key`."
    )

"""Keys. Checked before the body is read, so that a request with no key is cheap."""

import hmac
import os

from server.http.asgi import Scope, header
from server.http.errors import ApiError
from server.http.options import HttpOptions

ADAPTER_PATHS = tuple(f"{v1}/{un}load_lora_adapter" for v1 in ("", "/v1") for un in ("", "un"))
ADMIN_PATHS = frozenset(
    {"/update_weights_from_disk", "/release_memory_occupation", "/resume_memory_occupation"}
).union(ADAPTER_PATHS)
_MANUAL_PATHS = ("/docs", "/openapi.json")  # A browser cannot send a key until it has the page.


def authorize(scope: Scope, options: HttpOptions) -> None:
    path = scope["path"]
    # The router's patterns end in `$`, so they also match a path with a trailing newline.
    if path.rstrip() in ADMIN_PATHS:
        if options.admin_api_key is None:
            raise ApiError(403, "This route is off. Start the server with --admin-api-key.")
        _check(scope, options.admin_api_key, "admin key")
    elif options.api_key is not None and path not in _MANUAL_PATHS:
        _check(scope, options.api_key, "API key")


def _check(scope: Scope, key: str, name: str) -> None:
    scheme, _, token = header(scope, b"authorization").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", header(scope, b"x-api-key"))
    wanted = os.fsencode(key).strip()  # A Secret made from a file ends in a newline.
    if not any(each and hmac.compare_digest(each.strip(), wanted) for each in offered):
        raise ApiError(
            401, f"The {name} is missing or wrong: send `Authorization: Bearer KEY` or `x-api-key`."
        )

"""The one shape of every error."""

from msgspec import Struct

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "service_unavailable_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(Struct):
    error: ErrorDetail


class ApiError(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(_HEADERS.get(status, {}))
        kind = _TYPES.get(status, "invalid_request_error")
        self.reply = ErrorReply(ErrorDetail(message, kind, param, status))


class BadRequestError(ApiError):
    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(400, message, param)

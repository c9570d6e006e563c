"""Maps each exception to an HTTP status, and writes it in OpenAI's or Anthropic's shape."""

from collections.abc import Mapping

from msgspec import Struct

from server.errors import UnavailableError
from server.frontend.errors import GenerationError, InvalidRequestError, UnknownModelError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "service_unavailable_error",
}
_ANTHROPIC_TYPES = {
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# Indexed by the refused parameter. The tool runner of Anthropic's SDK asks the server to store the
# history. When it sees this error code, it falls back to sending the whole history each time.
_ANTHROPIC_DETAILS = {"thread": {"error_code": "thread_unsupported_request"}}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(Struct):
    error: ErrorDetail


class AnthropicErrorDetail(Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicErrorReply(Struct, tag="error"):
    error: AnthropicErrorDetail
    request_id: str | None


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


class ApiError(Exception):
    """Ends a request with an HTTP status. `extra_keys` go in the reply next to `error`.

    The access log records the message up to its first colon or quote, so put user text after one.
    """

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        *,
        extra_keys: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._extra_keys = extra_keys or {}
        self.headers = {**_HEADERS.get(status, {}), **(headers or {})}
        kind = _TYPES.get(status, "invalid_request_error")
        self.reply = ErrorReply(ErrorDetail(message, kind, param, status))

    def anthropic_reply(self, request_id: str | None) -> AnthropicErrorReply:
        kind = _ANTHROPIC_TYPES.get(self.status, self.reply.error.type)
        details = _ANTHROPIC_DETAILS.get(self.reply.error.param or "")
        return AnthropicErrorReply(AnthropicErrorDetail(kind, str(self), details), request_id)

    def reply_for(self, path: str, request_id: str | None) -> object:
        """Build the body in the shape that the clients of this path expect."""
        if is_anthropic(path):
            return self.anthropic_reply(request_id)
        return {**self._extra_keys, "error": self.reply.error}


_STATUSES = {
    UnknownModelError: 404,  # before its base class
    InvalidRequestError: 400,
    GenerationError: 500,
    UnavailableError: 503,
}
# Any other exception is a bug.
EXPECTED_ERRORS: tuple[type[Exception], ...] = (ApiError, *_STATUSES)


def to_api_error(cause: Exception) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    for kind, status in _STATUSES.items():
        if isinstance(cause, kind):
            return ApiError(status, str(cause), getattr(cause, "param", None))
    message = "Internal server error. The server's log has the cause."
    # uvicorn disconnects after it logs the traceback.
    return ApiError(500, message, headers={"connection": "close"})

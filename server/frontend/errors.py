"""The errors that fail one request. `server.errors.UnavailableError` can fail one too."""

_OVERFLOW = "The prompt is too long"


class InvalidRequestError(Exception):
    """The request is invalid, so a retry will fail too."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param  # the key at fault, as the client spelled it


class TextError(Exception):
    """A text or a chat cannot be tokenized. The message is written for the client."""


class ImageError(Exception):
    """An image cannot be used. The message continues a sentence that starts with its name."""


def overflow_message(context_length: int, excess: str) -> str:
    """Describe a context overflow in the phrases that clients match before they compact a chat."""
    return f"{_OVERFLOW}: {excess}. This model's maximum context length is {context_length} tokens."


def is_overflow(error: InvalidRequestError) -> bool:
    return str(error).startswith(_OVERFLOW)


class UnknownModelError(InvalidRequestError):
    """The request names a model or an adapter that is not served."""


class GenerationError(Exception):
    """The engine failed on this request. Other requests are not affected."""

"""Expected failures, which are reported as one message without a traceback."""


class LaunchError(Exception):
    """The server cannot start or continue. The message gives the cause and the remedy."""


class UsageError(LaunchError):
    """A setting is unknown, out of range, or in conflict with another."""


class RequestError(LaunchError, ValueError):
    """An `Engine` refused a call or failed on one prompt. The engine is still usable."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.index: int | None = None  # the position of the failed prompt in its batch
        self.replies: dict[int, object] = {}  # the finished replies, by their prompt's index


class UnavailableError(Exception):
    """The server cannot take this request now. Another replica or a retry may succeed."""

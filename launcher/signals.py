"""Turns SIGTERM and SIGINT into an exception, while there is no server to drain."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Signalled(SystemExit):
    """Unwinds the main thread. `except Exception` does not catch it, and asyncio passes it on."""


def raise_signalled(*_: object) -> NoReturn:
    raise Signalled


def gets_signals() -> bool:
    """Return whether this thread can handle signals, as only the main thread can."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def signals_raise() -> Iterator[None]:
    numbers = STOP_SIGNALS if gets_signals() else ()
    handlers = {number: signal.signal(number, raise_signalled) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)

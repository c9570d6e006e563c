"""Turns SIGTERM and SIGINT into an exception, while there is no server to drain."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Signalled(SystemExit):
    """Unwinds the main thread. `except Exception` does not catch it, and asyncio passes it on."""


def raise_signalled(*_: object) -> NoReturn:
    raise Signalled


def gets_signals() -> bool:
    """Return whether this thread can handle signals, as only the main thread can."""
    return threading.current_thread() is threading.main_thread()


def signals_raise() -> AbstractContextManager[None]:
    return _handling_signals(raise_signalled)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold a stop signal until the block has ended, and then pass it to the earlier handler.

    Use this around imports. A C extension's import can swallow `Signalled`, and crash later.
    """
    received: list[int] = []
    with _handling_signals(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if gets_signals() else ()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, earlier[number])

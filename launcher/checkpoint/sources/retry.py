"""Retries with backoff for the hub and bucket clients, and redaction of their URLs."""

import math
import random
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

from launcher.tasks.retries import RETRIES

FIRST_WAIT, MAX_WAIT = 0.25, 4.0
PATIENCE = 60.0  # seconds to keep trying after a failure, if no byte arrives meanwhile
_MAX_RETRY_AFTER = 300.0  # the period of the hub's rate limits


class Throttle:
    """The backoff that all connections of one client share.

    Invariants:
    - A failure pauses all new requests, and halves the number that may run at once. A store that
      is down therefore gets one request after each pause. Each success allows one more.
    - The pause doubles when a request fails that was sent after the last pause.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self.reset()

    def reset(self) -> None:
        with self._changed:
            self._limit, self._wait, self._resumes_at = math.inf, FIRST_WAIT, 0.0
            self.failing_since = math.inf  # the first failure since the last success
            self._changed.notify_all()

    def acquire(self) -> None:
        with self._changed:
            while (pause := self._resumes_at - time.monotonic()) > 0 or (
                self._running >= self._limit
            ):
                self._changed.wait(pause if pause > 0 else None)
            self._running += 1

    def release(self, *, has_succeeded: bool) -> None:
        """End a request. After a failure, call `back_off` first, or another would start at once."""
        with self._changed:
            self._running -= 1
            if has_succeeded:
                self._limit, self._wait, self.failing_since = self._limit + 1, FIRST_WAIT, math.inf
            self._changed.notify_all()

    def back_off(self, sent_at: float, at_least: float) -> float:
        """Note that a running request has failed. Return the seconds added to the pause."""
        with self._changed:
            now = time.monotonic()
            self.failing_since = min(self.failing_since, now)
            self._limit = max(1, min(self._limit, self._running) // 2)
            pause, before = at_least, max(now, self._resumes_at)
            if sent_at >= self._resumes_at:
                pause += self._wait * random.uniform(0.5, 1)
                self._wait = min(2 * self._wait, MAX_WAIT)
            if pause:
                self._resumes_at = max(before, now + pause)
            return max(0, self._resumes_at - before)


class Attempts:
    """The attempts at one request. Make each in a `turn`, and call `should_retry` inside that."""

    def __init__(self, throttle: Throttle) -> None:
        self.failures = 0
        self._throttle = throttle
        self._sent_at, self._failing_since = 0.0, math.inf

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._throttle.acquire()
        self._sent_at, failures, has_succeeded = time.monotonic(), self.failures, False
        try:
            yield
            has_succeeded = self.failures == failures
        finally:
            self._throttle.release(has_succeeded=has_succeeded)

    def note_progress(self) -> None:
        """Start the time limit again, because some bytes have arrived."""
        self._failing_since = self._throttle.failing_since = math.inf

    def should_retry(self, cause: str, retry_after: str | None = None) -> bool:
        """Back off after a transient failure. Return False instead if it is time to give up."""
        now, requested = time.monotonic(), _parse_retry_after(retry_after)
        self.failures += 1
        self._failing_since = min(self._failing_since, self._throttle.failing_since, now)
        if now - self._failing_since >= PATIENCE or requested > _MAX_RETRY_AFTER:
            self.give_up()
            return False
        RETRIES.add(cause, self._throttle.back_off(self._sent_at, requested))
        return True

    def give_up(self) -> None:
        """End the backoff, so that a later operation does not inherit it."""
        self._throttle.reset()


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def redact(text: str) -> str:
    """Remove the query and the password from every URL in a text."""
    return re.sub(r"(?<=://)[^/\s]*@", "", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text))


def _parse_retry_after(retry_after: str | None) -> float:
    """Parse a Retry-After header, which is a number of seconds or a date."""
    if retry_after and retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after or "").timestamp() - time.time())
    return 0

"""Retries with backoff for the hub and bucket clients, and redaction of their URLs."""

import logging
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

logger = logging.getLogger(__name__)

FIRST_WAIT, MAX_WAIT = 0.25, 8.0
PATIENCE = 60.0  # seconds to keep trying after a failure, if no byte arrives meanwhile
_MAX_RETRY_AFTER = 300.0  # the period of the hub's rate limits


class Backoff:
    def __init__(self) -> None:
        self._wait, self._gives_up_at = FIRST_WAIT, 0.0

    def wait(self, cause: str, retry_after: str | None = None) -> bool:
        """Sleep before the next attempt. Return False instead if it is time to give up."""
        now, requested = time.monotonic(), _parse_retry_after(retry_after)
        self._gives_up_at = self._gives_up_at or now + PATIENCE
        if now >= self._gives_up_at or requested > _MAX_RETRY_AFTER:
            return False
        wait = requested + self._wait * random.uniform(0.5, 1)
        logger.info("Trying again in %.1f s: %s", wait, cause)
        time.sleep(wait)
        self._wait = min(2 * self._wait, MAX_WAIT)
        return True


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

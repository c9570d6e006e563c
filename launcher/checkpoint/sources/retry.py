"""When to try a request again, and how to speak of one without giving away its signature."""

import logging
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

logger = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.25, 8.0
PATIENCE = 60.0  # seconds from the first failure, if no byte arrives meanwhile
_LONGEST_RETRY_AFTER = 300.0  # the window of the hub's rate limits


class Backoff:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._wait, self._gives_up_at = FIRST_WAIT, 0.0

    def wait(self, cause: str, retry_after: str | None = None) -> bool:
        """False if it is time to give up."""
        now, asked = time.monotonic(), _seconds(retry_after)
        self._gives_up_at = self._gives_up_at or now + PATIENCE
        if now >= self._gives_up_at or asked > _LONGEST_RETRY_AFTER:
            return False
        wait = asked + self._wait * random.uniform(0.5, 1)
        logger.info("Trying again in %.1f s: %s", wait, cause)
        time.sleep(wait)
        self._wait = min(2 * self._wait, LONGEST_WAIT)
        return True


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def redact(text: str) -> str:
    """Without the query or the password of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text))


def _seconds(retry_after: str | None) -> float:
    """The header is a number of seconds, or a date."""
    if retry_after and retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after or "").timestamp() - time.time())
    return 0

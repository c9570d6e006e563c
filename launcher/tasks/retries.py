"""Counts the retries of all downloads in this process, for the log, /startup and /metrics."""

import logging
import threading

logger = logging.getLogger(__name__)


class RetryCounter:
    """Logs one line at the first retry, and then nothing until `log_summary` is called."""

    def __init__(self) -> None:
        self.count = 0
        self.paused_seconds = 0.0  # the time for which a client paused all its connections
        self.last_cause = ""
        self._logged_count, self._logged_seconds = 0, 0.0
        self._lock = threading.Lock()

    def add(self, cause: str, paused_seconds: float) -> None:
        with self._lock:
            is_first = self.count == self._logged_count
            self.count, self.last_cause = self.count + 1, cause
            self.paused_seconds += paused_seconds
        if is_first:
            logger.info("Backing off and trying again. %s.", cause)

    def log_summary(self) -> None:
        """Log the retries since the last summary, if there were any."""
        with self._lock:
            count = self.count - self._logged_count
            seconds = self.paused_seconds - self._logged_seconds
            self._logged_count, self._logged_seconds = self.count, self.paused_seconds
        if count:
            logger.warning(
                "Download retries: %d, with %.1f s of backoff. The last cause: %s.",
                count,
                seconds,
                self.last_cause,
                extra={"fields": {"event": "retries", "retries": count, "backoff_s": seconds}},
            )


RETRIES = RetryCounter()

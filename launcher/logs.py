"""Writes a server's log to standard error, as text or JSON. The API and the command set it up.

Lines pass through a bounded queue to a writer thread, so a reader that stalls blocks no request.
When the queue is full, the oldest line is dropped, and a later line says how many were.
"""

import fcntl
import json
import logging
import os
import select
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import Empty, Queue
from typing import Any

from server.errors import LaunchError

logger = logging.getLogger(__name__)

BACKLOG_LINES = 1024
_TAIL_LINES = 64  # the lines that are kept at exit for a reader that has stalled
_STALL_SECONDS = 0.5
_EXIT_SECONDS = 2.0
_PIPE_BYTES = 1 << 20  # the largest pipe that Linux grants without privileges
_LOWEST_LEVELS = {"launcher": 0, "server": 0, "uvicorn": logging.WARNING}


class _ServerLog(QueueHandler):
    """Formats and queues one server's lines. It never blocks."""

    queue: Queue[Any]

    def __init__(self, level: int, formatter: logging.Formatter) -> None:
        super().__init__(Queue(BACKLOG_LINES))
        self.setLevel(level)
        self.setFormatter(formatter)
        self.thread_id = threading.get_ident()
        self.dropped = 0

    def enqueue(self, record: logging.LogRecord | None) -> None:
        self.keep_newest(BACKLOG_LINES - 1)
        self.queue.put_nowait(record)

    def keep_newest(self, count: int) -> None:
        with suppress(Empty):  # The writer thread takes lines too.
            while self.queue.qsize() > count:
                self.queue.get_nowait()
                self.dropped += 1


class _LogWriter(QueueListener):
    """Writes without a handler, because `logging.shutdown` waits for a stalled handler's lock."""

    def __init__(self, log: _ServerLog) -> None:
        super().__init__(log.queue)
        self._log = log
        self._reported_drops = 0

    def handle(self, record: logging.LogRecord) -> None:
        text = f"{record.msg}\n"
        if count := self._log.dropped - self._reported_drops:
            self._reported_drops += count
            message = f"{count} log lines were dropped: standard error was not being read"
            notice = logger.makeRecord(logger.name, logging.WARNING, "", 0, message, (), None)
            text = f"{self._log.format(notice)}\n{text}"
        with suppress(OSError, ValueError):  # The stream is closed, so there is nowhere to say so.
            _write_to_stderr(text)

    def stop(self) -> None:
        """Wait a short time for the last lines to be written, as they say why the server ended."""
        assert self._thread is not None
        self._log.enqueue(None)  # `None` ends a QueueListener's thread.
        self._thread.join(_STALL_SECONDS)
        if self._thread.is_alive():
            self._log.keep_newest(_TAIL_LINES)
            # A parent may read its pipe only after we exit. A larger pipe holds the last lines.
            with suppress(OSError):
                fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            self._thread.join(_EXIT_SECONDS)


def _write_to_stderr(text: str) -> None:
    stream = sys.stderr
    is_replaced = stream is not sys.__stderr__  # by the live progress display, or by a notebook
    if stream is None:
        return
    if is_replaced:
        stream.write(text)
        stream.flush()
        return
    # A thread that is stuck in `stream.write` holds a lock, and Python then aborts at exit.
    data = memoryview(text.encode(stream.encoding, "backslashreplace"))
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])


class _LogRouter(logging.Handler):
    """Passes each line to the log of the server whose thread wrote it, or else to the newest log.

    Loggers belong to the process, so all its servers share this handler, and no line is written
    twice. The handler is installed only while it has a log.
    """

    def __init__(self) -> None:
        super().__init__()
        self._logs: list[_ServerLog] = []  # newest first
        self._uninstall = ExitStack()

    def emit(self, record: logging.LogRecord) -> None:
        log = self.log_of_this_thread() or next(iter(self._logs), None)
        if log is not None and record.levelno >= log.level:
            log.emit(record)

    def log_of_this_thread(self) -> _ServerLog | None:
        return next((log for log in self._logs if log.thread_id == threading.get_ident()), None)

    @contextmanager
    def routing_to(self, log: _ServerLog) -> Iterator[None]:
        assert self.lock is not None
        with self.lock:
            self._set_logs([log, *self._logs])
        try:
            yield
        finally:
            with self.lock:
                self._set_logs([other for other in self._logs if other is not log])

    def _set_logs(self, logs: list[_ServerLog]) -> None:
        if not self._logs:
            self._install()
        self._logs = logs
        if not logs:
            self._uninstall.close()
            return
        level = min(log.level for log in logs)
        for name, lowest in _LOWEST_LEVELS.items():
            logging.getLogger(name).setLevel(max(level, lowest))

    def _install(self) -> None:
        for package_logger in map(logging.getLogger, _LOWEST_LEVELS):
            self._uninstall.callback(package_logger.setLevel, package_logger.level)
            self._uninstall.callback(package_logger.removeHandler, self)
            self._replace(package_logger, "propagate", False)
            package_logger.addHandler(self)
        last_resort = _LastResort(self)
        self._replace(logging, "lastResort", last_resort)
        self._replace(warnings, "showwarning", last_resort.show_warning)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._uninstall.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


class _LastResort(logging.Handler):
    """Catches warnings and loggers without a handler, such as asyncio's, on a server's thread.

    They would otherwise write to standard error from the event loop, and could block it. Those of
    other threads belong to the user's program, and go where they would go without us.
    """

    def __init__(self, router: _LogRouter) -> None:
        super().__init__(logging.WARNING)
        self._router = router
        self._previous_handler, self._previous_show = logging.lastResort, warnings.showwarning

    def handle(self, record: logging.LogRecord) -> bool:
        target = self._router if self._router.log_of_this_thread() else self._previous_handler
        return target is not None and bool(target.handle(record))

    def show_warning(
        self, message: Warning | str, category: type[Warning], file: str, line: int, *rest: Any
    ) -> None:
        if self._router.log_of_this_thread():
            logger.warning("%s:%d: %s: %s", file, line, category.__name__, message)
        else:
            self._previous_show(message, category, file, line, *rest)


_ROUTER = _LogRouter()


class _JsonFormatter(logging.Formatter):
    """Writes one object for each line. A call adds keys to it with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


@contextmanager
def logging_to_stderr(log_level: str, log_format: str) -> Iterator[None]:
    """Log to standard error inside the block. A program's own logging setup is left as it was."""
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    log = _ServerLog(_level(log_level), _JsonFormatter() if log_format == "json" else text)
    writer = _LogWriter(log)
    writer.start()
    try:
        with _ROUTER.routing_to(log):
            yield
    finally:
        writer.stop()


def _level(name: str) -> int:
    return logging.getLevelNamesMapping()[name.upper()]


def log_failure(error: Exception, log_level: str, log_format: str) -> None:
    """Log a fatal error whatever the log level, with its traceback if it is unexpected."""
    is_traced = log_level == "debug" or not isinstance(error, LaunchError)
    with logging_to_stderr(log_level, log_format):
        level = max(logging.ERROR, _level(log_level))
        logger.log(level, "%s", error, exc_info=error if is_traced else None)

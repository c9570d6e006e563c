"""The file of results in OpenAI's batch format, which is a job's only record of its progress."""

import fcntl
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from launcher.batch.input_file import LineError
from server.errors import LaunchError

logger = logging.getLogger(__name__)

_RESULT_START = b'{"id":"batch_req_'
_HEAD_BYTES = 2**16


class Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class Result(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: LineError | None


class _Status(Struct):
    status_code: int = 200


class EarlierResult(Struct):
    """The part of a result that a resume needs. Another program may have written it."""

    custom_id: str | None
    response: _Status | None
    id: str = ""
    error: Raw = Raw(b"null")

    @property
    def succeeded(self) -> bool:
        has_reply = self.response is not None and self.response.status_code == 200
        return has_reply and self.error == Raw(b"null")


class OutputFile:
    """Appends results to a file, or writes them to a pipe or a device.

    Invariants:
    - No other job can lock a regular file while it is open here.
    - Nothing is ever removed from the file but an unfinished result at its end.
    - After a failed write, nothing more is written, so no result follows an unfinished one.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._failure: LaunchError | None = None
        with self._reporting_errors():
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)

    def close(self) -> None:
        self._file.close()

    def is_same_file(self, other: BinaryIO) -> bool:
        return self._is_regular and os.path.sameopenfile(self._file.fileno(), other.fileno())

    def lock(self) -> None:
        try:
            if self._is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LaunchError(
                f"Another job is writing to {self.path}. Wait for it, or choose another -o."
            ) from None
        except OSError as error:  # Some network file systems have no locks.
            logger.warning("Cannot lock %s: %s. Run only one job on it.", self.path, error.strerror)

    def read_earlier_results(self) -> Iterator[EarlierResult]:
        """Yield the results in the file. Then make the file end with a whole line."""
        if not self._is_regular:
            return
        with self._reporting_errors(), open(self.path, "rb") as file:
            number, has_results, line = 0, False, b"\n"
            while file.peek(1):
                number, start, line = number + 1, file.tell(), _read_line(file)
                if not (content := line.removeprefix(b"\xef\xbb\xbf").strip()):
                    continue
                if result := _decode(content):
                    has_results = True
                    yield result
                elif not file.peek(1) and _is_unfinished(line, has_results):
                    self._file.truncate(start)
                    return
                else:
                    raise LaunchError(
                        f"Line {number} of {self.path} is not a batch result, so the file was "
                        "left as it is. Choose another -o, or remove that line."
                    )
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def write(self, result: Result) -> None:
        self._append(msgspec.json.encode(result) + b"\n")

    def sync(self) -> None:
        """Wait for the disk. A network file system may report a full disk only now."""
        if self._is_regular:
            with self._reporting_errors():
                os.fsync(self._file.fileno())

    def _append(self, line: bytes) -> None:
        if self._failure is not None:
            raise self._failure
        with self._reporting_errors():
            size, rest = os.fstat(self._file.fileno()).st_size, memoryview(line)
            try:
                while rest:
                    rest = rest[os.write(self._file.fileno(), rest) :]
            except OSError:
                with suppress(OSError):  # If this fails, the next run removes the fragment.
                    self._file.truncate(size)
                raise

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = LaunchError(f"Cannot write to {self.path}: {error.strerror}.")
            raise self._failure from error


def _read_line(file: BinaryIO) -> bytes:
    """Read one line. If it is long and cannot be a result, read only its start."""
    line = file.readline(_HEAD_BYTES)
    if not line.endswith(b"\n") and b'"custom_id"' in line:
        line += file.readline()
    return line


def _decode(content: bytes) -> EarlierResult | None:
    try:
        return msgspec.json.decode(content, type=EarlierResult)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _is_unfinished(line: bytes, follows_results: bool) -> bool:
    """Return True if the file's last line is what a killed job leaves, and not a user's data."""
    if line.endswith(b"\n"):
        return False
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(line, type=Raw)
        return False
    if follows_results:
        return line.startswith((b"{", b"\0"))  # A power cut can leave zeros.
    return _RESULT_START.startswith(line[: len(_RESULT_START)])

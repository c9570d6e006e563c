"""Holds a job's requests in a temporary SQLite database, and matches earlier results to them.

The database keeps memory flat however many ids there are. It also holds a copy of each request, so
the input may be a pipe, and may be edited while the job runs.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from launcher.batch.input_file import LineError, Request
from launcher.batch.output_file import EarlierResult
from server.errors import LaunchError

# A result's id names its request by content, so it survives when lines are added or reordered.
_RESULT_ID = re.compile(r"batch_req_([0-9a-f]{32})_([0-9]{1,18})")
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE requests (
        line INTEGER PRIMARY KEY, key, repeats, digest, custom_id, url, error, body
    );
    CREATE UNIQUE INDEX by_key ON requests (key, repeats);
    CREATE TABLE answered (line INTEGER PRIMARY KEY, succeeded);
"""


class RequestQueue:
    """Each request has a `key`: its `custom_id`, or its digest if it has none.

    Invariant: `repeats` counts the earlier lines with the same key, so the pair is unique.
    """

    def __init__(self) -> None:
        # An empty name makes a file that is unlinked at once, so even SIGKILL leaves nothing.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            key, error, repeats = _key(request.custom_id, request.digest), request.error, 0
            query = "SELECT repeats, line FROM requests WHERE key = ? ORDER BY repeats DESC LIMIT 1"
            if previous := self._database.execute(query, [key]).fetchone():
                repeats = previous[0] + 1
                message = f"Line {previous[1]} has the same custom_id."
                error = error or LineError(
                    "duplicate_custom_id", message, request.line, "custom_id"
                )
            row = request.line, key, repeats, request.digest, request.custom_id, request.url
            self._database.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*row, error and msgspec.json.encode(error), request.body),
            )

    def mark_answered(self, result: EarlierResult) -> bool:
        """Take the result's request off the queue. Return False if the input has no such request.

        Raises `LaunchError` if a request has been edited since it got a reply.
        """
        # Another program's result has no digest, and is matched by its custom_id alone.
        match = _RESULT_ID.fullmatch(result.id)
        digest, repeats = (match[1], int(match[2])) if match else (None, 0)
        query = "SELECT line, digest FROM requests WHERE key = ? AND repeats = ?"
        row = self._database.execute(query, [_key(result.custom_id, digest), repeats]).fetchone()
        if row is None:
            return False
        line, current_digest = row
        if digest in (None, current_digest):
            self._database.execute("REPLACE INTO answered VALUES (?, ?)", [line, result.succeeded])
            return True
        if result.succeeded:
            raise LaunchError(
                f"The output has a reply for the custom_id on line {line} of the input, but to a "
                "different request. Choose another -o, or remove that reply from the output."
            )
        return False

    def count(self) -> tuple[int, int, int]:
        """Count all requests, those with an earlier result, and the errors among those results."""
        (total,) = self._database.execute("SELECT count(*) FROM requests").fetchone()
        query = "SELECT count(*), total(NOT succeeded) FROM answered"
        answered, failed = self._database.execute(query).fetchone()
        return total, answered, int(failed)

    def unanswered(self, *, valid: bool) -> Iterator[tuple[str, Request]]:
        """Yield `(result id, request)` for the valid or the invalid requests, in input order."""
        rows = self._database.execute(
            "SELECT repeats, line, digest, custom_id, url, body, error FROM requests "
            "WHERE (error IS NULL) = ? AND line NOT IN (SELECT line FROM answered) ORDER BY line",
            [valid],
        )
        for repeats, line, digest, custom_id, url, body, encoded in rows:
            error = encoded and msgspec.json.decode(encoded, type=LineError)
            request = Request(line, digest, custom_id, url, body, error)
            yield f"batch_req_{digest}_{repeats}", request


def _key(custom_id: str | None, digest: str | None) -> str:
    return f"digest:{digest}" if custom_id is None else f"id:{custom_id}"

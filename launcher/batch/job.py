"""One run of `run-batch`: writes a result for each request that has none yet."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

import msgspec

from launcher.batch.input_file import LineError, Request, read_requests
from launcher.batch.output_file import OutputFile, Response, Result
from launcher.batch.request_queue import RequestQueue
from server.errors import LaunchError, UsageError

if TYPE_CHECKING:
    from server.http.local import LocalClient

logger = logging.getLogger(__name__)


class Job:
    """Invariants:

    - `answered` counts the input's requests that have a result in the output, from any run.
    - `failed` counts the errors among those results.
    - A request that gets a 503 has no result, so the next run retries it.
    """

    def __init__(self, queue: RequestQueue, output: OutputFile) -> None:
        self._queue, self._output = queue, output
        self.total, self.answered, self.failed = queue.count()
        self._last_503_message = ""

    def answer_invalid_lines(self) -> None:
        """Write the errors that can be found without a model."""
        for result_id, request in self._queue.unanswered(valid=False):
            self._write(Result(result_id, request.custom_id, None, request.error))

    async def answer_requests(self, client: "LocalClient") -> None:
        requests = self._queue.unanswered(valid=True)
        await client.run_all(self._answer(client, *entry) for entry in requests)

    def finish(self) -> None:
        """Flush the output to disk. Raise `LaunchError` unless every request has a result."""
        self._output.sync()
        if self.answered < self.total:
            raise LaunchError(f"Some requests could not be served: {self._last_503_message}")

    def describe_progress(self) -> str:
        return (
            f"{self.answered:,} of {self.total:,} requests have a result ({self.failed:,} failed)"
        )

    async def _answer(self, client: "LocalClient", result_id: str, request: Request) -> None:
        status, body, detail = await client.respond(request.url, request.body)
        if detail is not None and status == 503:
            self._last_503_message = detail.message
            if client.context.lifecycle.state != "ready":
                raise LaunchError(detail.message)
            return
        error = (
            LineError(detail.type, detail.message, request.line, detail.param) if detail else None
        )
        response = Response(status, os.urandom(16).hex(), msgspec.Raw(body))
        self._write(Result(result_id, request.custom_id, response, error))

    def _write(self, result: Result) -> None:
        self._output.write(result)
        self.answered += 1
        self.failed += result.error is not None


@contextmanager
def open_job(input_path: str, output_path: str) -> Iterator[Job]:
    """Read both files, and lock the output. Raise `LaunchError` if they do not belong together."""
    with ExitStack() as stack:
        try:
            input_file = stack.enter_context(open(input_path, "rb"))
        except OSError as error:
            raise LaunchError(f"Cannot read {input_path}: {error.strerror}.") from error
        output = stack.enter_context(closing(OutputFile(output_path)))
        if output.is_same_file(input_file):
            raise UsageError(f"{output_path} is the input file. Choose another -o.")
        output.lock()
        queue = stack.enter_context(closing(RequestQueue()))
        try:
            queue.add(read_requests(input_file))
            unmatched = sum(not queue.mark_answered(old) for old in output.read_earlier_results())
        except sqlite3.OperationalError as error:
            raise LaunchError(
                f"Cannot copy the requests to a temporary file: {error}. Set TMPDIR to a folder "
                "with more room."
            ) from error
        if unmatched:
            logger.warning("Keeping %d results whose lines are no longer in the input", unmatched)
        yield Job(queue, output)

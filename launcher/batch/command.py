"""The `run-batch` command: its flags, the model's start and stop, and the display of progress."""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from launcher.batch.job import Job, open_job
from launcher.boot import job_flag, open_service
from launcher.lifecycle.service_thread import ServiceThread
from launcher.logs import logging_to_stderr
from launcher.progress_bar import open_progress_bar
from launcher.settings.fields import Settings
from launcher.signals import Signalled
from server.errors import LaunchError, UsageError

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10


def take_flags(argv: list[str]) -> tuple[Callable[[Settings], None], list[str]]:
    """Read the command's own flags. Return the command, and the remaining arguments."""
    parser = argparse.ArgumentParser(
        prog="launch-server run-batch",
        usage="%(prog)s [MODEL] -i FILE -o FILE [flags]",
        description="Answer a file of requests in OpenAI's batch format, without opening a port.",
        epilog="The other flags are the server's. launch-server --help lists them.",
        allow_abbrev=False,
    )
    for short, name, meaning in (
        ("-i", "input", "The requests, as one JSON object on each line."),
        ("-o", "output", "Append the results to this file, and skip the requests that it answers."),
    ):
        flags = short, f"--{name}-file", f"--{name}_file"
        parser.add_argument(*flags, metavar="FILE", required=True, help=meaning)
    files, others = parser.parse_known_args(argv)
    return partial(run_batch, files.input_file, files.output_file), others


def run_batch(input_path: str, output_path: str, settings: Settings) -> None:
    """Write a result for each request. Raise `LaunchError` if any is left without one."""
    if flag := job_flag(settings):
        raise UsageError(f"{flag} answers no requests, so it cannot be used with run-batch.")
    if settings.node_rank:
        raise UsageError("Only node 0 takes requests. Start the other nodes without run-batch.")
    job = None
    try:
        with logging_to_stderr(settings.log_level, settings.log_format):
            logger.info("Reading %s", input_path)
            with open_job(input_path, output_path) as job:
                job.answer_invalid_lines()
                if job.answered < job.total:
                    logger.info("%s", job.describe_progress())
                    _answer_with_model(job, settings)
                job.finish()
            level = logging.WARNING if job.failed or not job.total else logging.INFO
            logger.log(level, "Done: %s in %s", job.describe_progress(), output_path)
    except (Signalled, LaunchError) as error:
        if isinstance(error, UsageError):
            raise
        message = "Stopped by a signal." if isinstance(error, Signalled) else str(error)
        if job is not None and job.answered:
            message += f" So far, {job.describe_progress()}. Run the command again to continue."
        raise LaunchError(message) from error


def _answer_with_model(job: Job, settings: Settings) -> None:
    """Run the job on the service's thread, where a signal cannot interrupt a write."""
    shows_bar = sys.stderr.isatty() and settings.log_format == "text"
    shows_bar = shows_bar and settings.log_level in ("debug", "info")
    with closing(ServiceThread(partial(open_service, settings, listen=False))) as thread:
        thread.start()
        thread.ready.result()
        with closing(_ProgressDisplay(job, shows_bar)) as display:
            thread.run(partial(job.answer_requests, thread.service.client), display.update)


class _ProgressDisplay:
    """Shows a bar on a terminal, and writes a log line at intervals elsewhere."""

    def __init__(self, job: Job, shows_bar: bool) -> None:
        self._job, self._shows_bar = job, shows_bar
        self._bar = open_progress_bar(job.total, shows_bar, unit="request", initial=job.answered)
        self._logged_at = time.monotonic()

    def update(self) -> None:
        if self._shows_bar:
            self._bar.set_postfix(failed=self._job.failed, refresh=False)
            self._bar.update(self._job.answered - self._bar.n)
        elif time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s", self._job.describe_progress())

    def close(self) -> None:
        self.update()
        self._bar.close()

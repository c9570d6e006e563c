"""The public functions that run a server. `boot.py` shows what a launch does."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from launcher.boot import job_flag, open_service, run
from launcher.settings.fields import Settings
from launcher.signals import gets_signals
from server.errors import UsageError


@dataclass(frozen=True)
class Server:
    """A server that is verified and taking requests."""

    url: str


def serve(settings: Settings) -> None:
    """Do what the command does: serve until SIGINT or SIGTERM, or finish a job.

    The jobs are `dry_run`, `download_only` and `warm_cache`. Raises `LaunchError` if the start
    fails, the engine dies, or a signal stops a job. A server needs the main thread, and no event
    loop may be running on it.
    """
    remedy = "Use launch() or Engine here."
    if not (gets_signals() or job_flag(settings)):
        raise UsageError(f"serve() stops on a signal, which only the main thread gets. {remedy}")
    if _has_running_loop() and not settings.dry_run:
        raise UsageError(f"serve() would block the event loop that is running. {remedy}")
    run(settings)


@asynccontextmanager
async def launch(settings: Settings) -> AsyncIterator[Server]:
    """Start a server on a thread of its own and yield it ready; drain and stop it on exit.

    It leaves signals alone. Raises `LaunchError` on entry if the start fails, and on exit if the
    engine died meanwhile.
    """
    from asyncio import wrap_future

    from launcher.lifecycle.service_thread import ServiceThread

    refuse_jobs(settings)
    thread = ServiceThread(partial(open_service, settings))
    try:
        thread.start()
        await wrap_future(thread.ready)
        try:
            yield Server(thread.service.url)
        finally:
            thread.stop(drain=True)
            await wrap_future(thread.ended)
    finally:
        thread.close()  # It has ended already, unless this task was cancelled.


def refuse_jobs(settings: Settings) -> None:
    if job := job_flag(settings):
        raise UsageError(f"{job} starts no server; pass these settings to serve().")


def _has_running_loop() -> bool:
    if asyncio := sys.modules.get("asyncio"):  # Importing it would delay the ranks.
        with suppress(RuntimeError):
            return bool(asyncio.get_running_loop())
    return False

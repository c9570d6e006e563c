"""The public ways to run a server. Each imports the machinery only once the ranks are spawned."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from launcher.settings.fields import Settings
from launcher.settings.option import flag
from launcher.signals import Signalled, gets_signals, signals_raise
from server.errors import LaunchError, UsageError

if TYPE_CHECKING:
    from launcher.lifecycle.service import Service


@dataclass(frozen=True)
class Server:
    """A server that is verified and taking requests."""

    url: str


def serve(settings: Settings) -> None:
    """Do what the command does: serve until SIGINT or SIGTERM, or finish a do-and-exit setting.

    Raises `LaunchError` if the start fails, the engine dies, or a do-and-exit run is stopped before
    it is done. A server needs the main thread, and no event loop may be running on it.
    """
    remedy = "Use launch() or Engine here."
    if not (gets_signals() or _job(settings)):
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
        thread.close()  # it has ended already, unless this task was cancelled


@contextmanager
def open_service(
    settings: Settings, origin: float | None = None, *, listen: bool = True
) -> Iterator["Service"]:
    """Spawns the ranks, and yields a service that has yet to run. On exit nothing is left."""
    from launcher.boot import boot

    with boot(settings, origin, listen=listen) as resources:
        # The ranks are importing torch by now, so these imports delay nothing.
        from launcher.logs import logging_to_stderr
        from launcher.wiring import make_service

        with logging_to_stderr(settings.log_level, settings.log_format):
            yield make_service(resources)


def refuse_jobs(settings: Settings) -> None:
    if job := _job(settings):
        raise UsageError(f"{job} starts no server; pass these settings to serve().")


def run(settings: Settings, origin: float | None = None) -> None:
    """The blocking run behind `serve` and the command. Times count from `origin`, or from now."""
    callers_error = sys.exception()
    try:
        with signals_raise():
            _run(settings, origin)
    except Signalled as stop:
        if job := _job(settings):
            raise LaunchError(f"Stopped by a signal before {job} was done.") from None
        if isinstance(error := stop.__context__, LaunchError) and error is not callers_error:
            raise error from None  # the signal came while this failure unwound


def _job(settings: Settings) -> str | None:
    """The do-and-exit flag, if one is set."""
    names = ("dry_run", "download_only", "warm_cache")
    return next((flag(name) for name in names if getattr(settings, name)), None)


def _has_running_loop() -> bool:
    if asyncio := sys.modules.get("asyncio"):  # importing it would delay the ranks
        with suppress(RuntimeError):
            return bool(asyncio.get_running_loop())
    return False


def _run(settings: Settings, origin: float | None) -> None:
    if settings.dry_run or settings.download_only:
        from launcher.logs import logging_to_stderr
        from launcher.wiring import run_without_ranks

        with logging_to_stderr(settings.log_level, settings.log_format):
            run_without_ranks(settings)
        return
    with open_service(settings, origin) as service:
        import asyncio

        if not asyncio.run(service.run_until_signal()):
            raise Signalled

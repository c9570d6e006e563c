"""The front process's main loop: start, serve, and stop on a signal or a dead or hung rank."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Coroutine
from importlib import import_module
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from launcher.lifecycle.states import State
from launcher.lifecycle.watchdog import watch
from launcher.signals import STOP_SIGNALS, gets_signals
from launcher.tasks.display import log_timeline, show_progress
from launcher.tasks.orchestrator import Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.trace import write_trace
from server.errors import LaunchError
from server.http.options import HttpOptions
from server.platforms.platform import Platform

if TYPE_CHECKING:
    from launcher.lifecycle.pool.pool import ModelPool
    from launcher.lifecycle.supervisor import Supervisor
    from server.http.local import LocalClient
    from server.http.serving import HttpServer

    Models = Supervisor | ModelPool

logger = logging.getLogger(__name__)

_HUNG_LINGER = 1.0  # seconds between a hang and the exit, so that a liveness probe can see it


class ServiceOptions(Struct, frozen=True, kw_only=True):
    model_label: str  # for the first line of the log
    platform: Platform
    warnings: list[str]  # logged after that line
    url: str
    http: HttpOptions
    warm_cache: bool
    log_format: str
    trace_path: str | None
    watchdog_timeout: float
    shutdown_delay: float
    shutdown_timeout: float


class Service:
    client: "LocalClient"  # once ready, in place of a listener

    def __init__(
        self,
        options: ServiceOptions,
        listener: socket.socket | None,
        make_supervisor: Callable[[], "Models"],
    ) -> None:
        """`make_supervisor` is called on the event loop."""
        self._options, self._listener, self._make_supervisor = options, listener, make_supervisor
        self.url = options.url
        self._http: HttpServer | None = None
        self._stop = asyncio.Event()  # the first signal: drain, then stop
        self._stop_now = asyncio.Event()  # the second: cut the drain short
        self._was_signalled = False  # another node may have begun the drain

    async def run_until_signal(self) -> bool:
        """Returns whether it came to its own end, as only --warm-cache does."""
        loop = asyncio.get_running_loop()
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if gets_signals()}
        for number in handlers:
            loop.add_signal_handler(number, self._on_signal)
        try:
            await self.run()
            return not self._stop.is_set()
        finally:
            for number, handler in handlers.items():
                loop.remove_signal_handler(number)
                signal.signal(number, handler)

    def stop(self, drain: bool) -> None:
        self._stop.set()
        if not drain:
            self._stop_now.set()

    def _on_signal(self) -> None:
        self.stop(drain=not self._was_signalled)
        self._was_signalled = True

    async def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        options = self._options
        logger.info("Starting %s on %s", options.model_label, options.platform.name)
        for warning in options.warnings:
            logger.warning("%s", warning)
        supervisor = self._make_supervisor()
        if options.trace_path:  # written now too, so that a bad path fails at once
            write_trace(options.trace_path, supervisor.timeline, supervisor.ranks.group.local)
        await supervisor.ranks.group.connect(supervisor.fail)
        try:
            serving = supervisor.spawn(self._start_and_serve(supervisor, on_ready))
            await wait_for_first(serving, supervisor.failure, self._stop.wait())
            if serving.done():
                serving.result()
            elif not supervisor.failure.done():
                await self._drain(supervisor)
            if supervisor.machine.state is State.HUNG:
                await wait_for_first(asyncio.sleep(_HUNG_LINGER), self._stop.wait())
        except LaunchError as error:
            supervisor.fail(error)
        finally:
            await supervisor.close()
            if self._http is not None:
                await self._http.stop()
            self._write_trace(supervisor)
        if supervisor.failure.done():
            raise supervisor.failure.result()

    async def _start_and_serve(self, supervisor: "Models", on_ready: Callable[[], None]) -> None:
        """Returns only under --warm-cache, or when the engine hangs."""
        async with show_progress(supervisor.timeline, self._options.log_format):
            await supervisor.start(self._http_phases(supervisor))
        report = supervisor.report()
        where = f" at {self._options.url}" if self._options.url else ""
        logger.info("Ready in %.2f s%s", report["elapsed_s"], where)
        log_timeline(supervisor.timeline)
        on_ready()
        watchdog = supervisor.spawn(watch(supervisor, self._options.watchdog_timeout))
        self._write_trace(supervisor)
        is_done = self._options.warm_cache and not self._options.platform.cache_variables
        if is_done and len(supervisor.models) == 1:
            return  # with no compiler, the deferred work leaves nothing on disk
        await supervisor.run_deferred_work()
        self._write_trace(supervisor)
        if not self._options.warm_cache:
            await watchdog

    def _http_phases(self, supervisor: "Models") -> list[Phase]:
        """The probes start first, on bare uvicorn, because FastAPI is much slower to import."""
        if (listener := self._listener) is None:
            return [] if self._options.warm_cache else [self._local_phase(supervisor)]

        async def probes(_: Progress) -> None:
            await in_thread(import_module, "server.http.serving")
            from server.http.serving import HttpServer

            self._http = HttpServer(listener, supervisor, self._options.http)
            await self._http.start()

        async def api(_: Progress) -> None:
            assert self._http is not None
            await in_thread(self._http.load_app)

        return [Phase("probes", "front", probes), Phase("api", "front", api)]

    def _local_phase(self, supervisor: "Models") -> Phase:
        def load() -> None:
            from server.http.local import LocalClient

            self.client = LocalClient(supervisor, self._options.http)
            self.client.load_app()

        return Phase("api", "front", lambda _: in_thread(load))

    async def _delay(self, supervisor: "Models") -> None:
        """A Service forgets a deleted pod, but leaves it the connections that are open."""
        seconds, http = self._options.shutdown_delay, self._http
        if seconds and http and supervisor.state == "ready":
            logger.info("Stopping in %g s", seconds)
            http.stop_keeping_alive()
            await wait_for_first(asyncio.sleep(seconds), self._stop_now.wait(), supervisor.failure)
            http.close_kept_connections()

    async def _drain(self, supervisor: "Models") -> None:
        await self._delay(supervisor)
        if supervisor.failure.done():
            return
        supervisor.drain()
        if supervisor.machine.state is not State.STOPPED and self._http is not None:
            self._http.begin_drain()
            limit = self._options.shutdown_timeout
            logger.info("Stopping: accepted requests have %g s to finish", limit)
            await wait_for_first(
                self._http.drained(),
                asyncio.sleep(limit),
                self._stop_now.wait(),
                supervisor.failure,
            )
        logger.info("Stopped")

    def _write_trace(self, supervisor: "Models") -> None:
        if path := self._options.trace_path:
            try:
                write_trace(path, supervisor.timeline, supervisor.ranks.group.local)
            except LaunchError as error:
                logger.warning("%s", error)


async def wait_for_first(*waits: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> None:
    """Wait for any one. Coroutines are cancelled afterwards; futures are left as they are."""
    futures = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait, future in zip(waits, futures, strict=True):
            if future is not wait:
                future.cancel()

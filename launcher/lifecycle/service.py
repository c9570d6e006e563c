"""The front process's main loop: start, serve, and stop on a signal or when a rank fails."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from launcher import host
from launcher.lifecycle.model_set import ModelSet
from launcher.lifecycle.watchdog import watch
from launcher.signals import STOP_SIGNALS, gets_signals
from launcher.tasks.display import log_bottleneck, log_timeline, show_progress
from launcher.tasks.orchestrator import Phase, in_thread, wait_for_first
from launcher.tasks.progress import Progress
from launcher.tasks.trace import write_trace
from server.errors import LaunchError
from server.http.options import HttpOptions
from server.platforms.platform import Platform

if TYPE_CHECKING:
    from launcher.lifecycle.tracing import Tracer
    from server.http.local import LocalClient
    from server.http.serving import HttpServer

logger = logging.getLogger(__name__)

_HUNG_LINGER_SECONDS = 1.0  # between a hang and the exit, so that a liveness probe can see it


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
    client: "LocalClient"  # for an `Engine`, which has no listener; set by the `api` phase
    _models: ModelSet  # set by `run`

    def __init__(
        self,
        options: ServiceOptions,
        listener: socket.socket | None,
        make_models: Callable[[], ModelSet],
        tracer: "Tracer | None",
    ) -> None:
        """`make_models` is called on the event loop."""
        self._options, self._listener, self._make_models = options, listener, make_models
        self._tracer = tracer
        self.url = options.url
        self._http: HttpServer | None = None
        self._stop = asyncio.Event()  # the first signal: drain, and then stop
        self._stop_now = asyncio.Event()  # the second signal: cut the drain short
        self._was_signalled = False  # `_stop` cannot tell, since another node may have set it
        self._signalled_again = asyncio.Event()  # An `Engine` does not drain, but it does save.
        self._watchdog: asyncio.Task[None] | None = None

    async def run_until_signal(self) -> bool:
        """Run the service. Return True if it ended by itself, as only --warm-cache does."""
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

    def stop(self, drain: bool = True) -> None:
        self._stop.set()
        if not drain:
            self._stop_now.set()

    def _on_signal(self) -> None:
        self.stop(drain=not self._was_signalled)
        if self._was_signalled:
            self._signalled_again.set()
        self._was_signalled = True

    async def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        options = self._options
        logger.info("Starting %s on %s", options.model_label, options.platform.name)
        for warning in options.warnings:
            logger.warning("%s", warning)
        self._models = models = self._make_models()
        if self._tracer is not None:
            self._tracer.watch(models)
        if options.trace_path:  # It is written now too, so that a bad path fails at once.
            write_trace(options.trace_path, models.timeline, models.group.local)
        await models.group.connect(models.fail)
        await models.cluster.open(models, self.stop)
        try:
            serving = models.spawn(self._start_and_serve(on_ready))
            await wait_for_first(serving, models.failure, self._stop.wait())
            if serving.done():
                serving.result()
            elif not models.failure.done():
                await (self._drain() if models.cluster.is_leader else self._leave_cluster())
            if self._watchdog is not None and self._watchdog.done():
                await wait_for_first(asyncio.sleep(_HUNG_LINGER_SECONDS), self._stop.wait())
        except LaunchError as error:
            models.fail(error)
        finally:
            await models.close()
            if self._http is not None:
                await self._http.stop()
            self._write_trace()
            if self._tracer is not None:
                await self._tracer.close(models)
        if models.failure.done():
            raise models.failure.result()

    async def _start_and_serve(self, on_ready: Callable[[], None]) -> None:
        """Start the server. Return only when --warm-cache is done, or when the ranks hang."""
        options, models = self._options, self._models
        async with show_progress(models.timeline, models.monitor, options.log_format):
            await models.start(*self._http_phases())
        self._log_ready()
        log_timeline(models.timeline)
        log_bottleneck(models.monitor.report(), models.timeline.now())
        if self._tracer is not None:
            self._tracer.trace_start(models)
            models.spawn(self._tracer.send_when_idle(models))
        on_ready()
        self._watchdog = models.spawn(watch(models, options.watchdog_timeout))
        self._write_trace()
        if options.warm_cache:
            # With no compiler, what a load leaves for after ready puts nothing on disk.
            first, *others = models.models.values()
            if options.platform.cache_variables or others:
                await models.load_each_in_turn()
            elif first.loads.tower is not None:  # except a vision tower's download
                await first.loads.finish_deferred_work()
            return
        models.spawn_critical(models.load_vocabulary_when_idle())
        await models.finish_start()
        self._write_trace()
        models.spawn(models.read_ahead())
        await self._watchdog

    def _log_ready(self) -> None:
        url, report = self._options.url, self._models.report()
        fields = {"event": "ready", "url": url or None, **report}
        where = f" at {url}" if url else ""
        logger.info("Ready in %.2f s%s", report["elapsed_s"], where, extra={"fields": fields})

    def _http_phases(self) -> tuple[Phase | None, Phase | None]:
        """Return the phases `probes` and `api`. Probes come first, as FastAPI is slow to import."""
        if self._options.warm_cache:
            return None, None
        if self._listener is None:
            return None, Phase("front", lambda _: in_thread(self._load_local_client))
        api = Phase("front", self._load_api) if self._models.cluster.is_leader else None
        return Phase("front", self._start_probes), api

    async def _start_probes(self, _: Progress) -> None:
        assert self._listener is not None
        server_class = await in_thread(_import_http_server)
        self._http = server_class(self._listener, self._models, self._options.http, self._tracer)
        await self._http.start()

    async def _load_api(self, _: Progress) -> None:
        assert self._http is not None
        await in_thread(self._http.load_app)
        self._models.spawn_critical(self._http.preload_handlers())

    def _load_local_client(self) -> None:
        from server.http.local import LocalClient

        self.client = LocalClient(self._models, self._options.http, self._tracer)
        self.client.load_app()

    async def _drain(self) -> None:
        models, http = self._models, self._http
        await self._wait_out_shutdown_delay()
        if models.failure.done():
            return
        models.drain()
        limit, began = self._options.shutdown_timeout, host.now()
        if models.has_started and http is not None:
            http.begin_drain()
            logger.info("Stopping: accepted requests have %g s to finish", limit)
            await wait_for_first(
                http.drained(), asyncio.sleep(limit), self._stop_now.wait(), models.failure
            )
        if models.has_started:
            saving = models.save_prefixes(began + limit - host.now())
            await wait_for_first(saving, self._signalled_again.wait(), models.failure)
        logger.info("Stopped")

    async def _wait_out_shutdown_delay(self) -> None:
        """Go on serving, while clients move their kept connections to other pods.

        Kubernetes stops routing new connections to a deleted pod, but leaves the open ones.
        """
        seconds, http, models = self._options.shutdown_delay, self._http, self._models
        if seconds and http and models.state == "ready":
            logger.info("Stopping in %g s", seconds)
            http.stop_keeping_alive()
            await wait_for_first(asyncio.sleep(seconds), self._stop_now.wait(), models.failure)
            http.close_kept_connections()

    async def _leave_cluster(self) -> None:
        models = self._models
        await wait_for_first(models.cluster.leave(), self._stop_now.wait(), models.failure)
        logger.info("Stopped")

    def _write_trace(self) -> None:
        if path := self._options.trace_path:
            try:
                write_trace(path, self._models.timeline, self._models.group.local)
            except LaunchError as error:
                logger.warning("%s", error)


def _import_http_server() -> type["HttpServer"]:
    from server.http.serving import HttpServer

    return HttpServer

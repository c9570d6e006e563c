"""The models of a server, which share its ranks, and start, fail and stop together.

A server with one model is a set of one. The HTTP side sees a `ModelSet` as the `Lifecycle`, and
the cluster sees it as its `Node`.
"""

import asyncio
import logging
import signal
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from launcher.cluster.interface import Cluster, Facts, Run, Work
from launcher.ipc import messages
from launcher.ipc.rank_group import RankGroup, RankKilledError
from launcher.ipc.ranks import ModelRanks
from launcher.lifecycle import operations
from launcher.lifecycle.cache import ModelCache
from launcher.lifecycle.model import Model
from launcher.lifecycle.states import Event
from launcher.loading.graphs import SERVER
from launcher.loading.options import ModelOptions
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.retries import RETRIES
from launcher.tasks.timeline import Operation, Timeline
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import (
    ALL_MEMORY,
    MemoryParts,
    PublicState,
    RankMemory,
    StartupReport,
    run_all,
)
from server.frontend.text.vocabulary.proxy import TokenizerProxy

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SPARE_TOKENIZERS = 4  # kept for models that are not loaded; a large one takes 100 MB
_IDLE_CHECK_SECONDS = 1.0
_STATE_PRIORITY: tuple[PublicState, ...] = ("failed", "draining", "ready", "starting", "sleeping")


class ModelSetOptions(Struct, frozen=True, kw_only=True):
    models: tuple[ModelOptions, ...]  # the first is loaded at the start
    max_loaded_models: int
    idle_timeout: float | None


class ModelSet:
    def __init__(
        self, options: ModelSetOptions, group: RankGroup, cluster: Cluster, origin: float
    ) -> None:
        """Call it on the event loop. `origin` is time zero of the timelines."""
        self.options, self.group, self.cluster = options, group, cluster
        self.cache = ModelCache(options.max_loaded_models)
        self.failure: asyncio.Future[LaunchError] = asyncio.get_running_loop().create_future()
        ranks = [ModelRanks(group, Timeline(origin)) for _ in options.models]
        self.timeline = ranks[0].timeline  # The server's start is shown with the first model's.
        self.phases = Orchestrator(self.timeline, Operation.START, SERVER)
        self._models = list(map(partial(Model, self), options.models, ranks))
        self.models: Mapping[str, Model] = {model.name: model for model in self._models}
        self.monitor = self._models[0].loader.monitor
        self._rank_facts: Facts = {}
        self._ready_at: float | None = None
        self._proxy: TokenizerProxy | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def state(self) -> PublicState:
        """The server is ready if any model can be asked for, and sleeps only when all do."""
        states = (model.machine.rules.public for model in self._models)
        return self.cluster.public_state(min(states, key=_STATE_PRIORITY.index))

    @property
    def has_started(self) -> bool:
        return self._ready_at is not None

    def report(self) -> StartupReport:
        first = self._models[0]
        report = StartupReport(
            state=self.state,
            mode=first.versions.mode,
            elapsed_s=self._ready_at or self.timeline.now(),
            phases=self.timeline.report(),
            bottleneck=self.monitor.report(),
            download_retries=RETRIES.count,
        )
        if first.options.load.on_demand and self.cluster.is_leader:
            report["models"] = [model.report() for model in self._models]
        if nodes := self.cluster.node_reports(report):
            report["nodes"] = nodes
        return report

    def rank_memory(self) -> list[RankMemory]:
        return self.group.memory()

    async def start(self, probes: Phase | None = None, api: Phase | None = None) -> None:
        """Run the server's phases and the first model's load, side by side.

        If that model fails to load, a server that has other models starts all the same.
        """
        first, *others = self._models
        spawned_at = round(self.group.spawned_at - self.timeline.origin, 4)
        imports = Phase("ranks", self._start_ranks, started_at=spawned_at)
        join = Phase("ranks", self._join) if self.cluster.has_peers else None
        self.monitor.begin(Operation.START)
        async with self.phases:
            self.phases.guard(self._limit_server_phases())
            self.phases.start({"import": imports, "probes": probes, "api": api, "join": join})
            if self.cluster.is_leader:
                error = await self._load_first()
            else:
                error = await self.cluster.follow_start()
            if error is not None and not others:
                raise error
        await self.cluster.wait_for_leader()
        self._ready_at = self.timeline.now()
        self.monitor.finish()
        if self.cluster.is_leader:
            for model in others:
                model.machine.apply(Event.ALLOW_LOAD)
            if error is None:
                first.loads.serve()
            else:
                first.loads.back_off(error)

    async def _load_first(self) -> LaunchError | None:
        first = self._models[0]
        try:
            return await first.loads.load(Operation.START)
        finally:
            self._proxy = first.versions.current.proxy if first.versions.current else None

    async def _limit_server_phases(self) -> None:
        try:
            await self._models[0].loader.runner.enforce_timeouts()
        except LaunchError:
            if not self.phases.has_finished:  # Otherwise only the first model is late.
                raise

    async def _start_ranks(self, progress: Progress) -> None:
        task = messages.Start([model.ranks for model in self.options.models])
        reply, *_ = await self._models[0].ranks.call(task, progress)
        self._rank_facts = reply.facts
        for note in reply.notes:
            logger.info("%s", note)
        for warning in reply.warnings:
            logger.warning("%s", warning)

    async def _join(self, progress: Progress) -> None:
        await self.cluster.join(self._rank_facts, progress)

    async def execute(self, work: Work, run: Run) -> None:
        await self._models[work.model_index].loader.execute(work, run)

    async def finish_start(self) -> None:
        """Wait for what the first load has left for after ready."""
        await self._models[0].loads.wait_for_deferred_work()

    async def load_vocabulary_when_idle(self) -> None:
        """Move the vocabulary from its child into this process. That holds the GIL for long."""
        if self._proxy is not None:
            await asyncio.sleep(_IDLE_CHECK_SECONDS)  # The first requests come just after ready.
            while self._models[0].is_in_use:
                await asyncio.sleep(_IDLE_CHECK_SECONDS)
            await in_thread(self._proxy.load_locally)

    async def load_each_in_turn(self) -> None:
        for model in self._models:
            await model.load_now()
            await model.loads.wait_for_deferred_work()

    async def read_ahead(self) -> None:
        """Read the next models' tokenizers, which take as long to load as small weights do."""
        for model in self._models[1 : 1 + _SPARE_TOKENIZERS] if self.cluster.is_leader else ():
            await self.cache.wait_until_idle()  # Loading a tokenizer holds the GIL.
            with suppress(LaunchError, UnavailableError):  # The first request gets the error.
                await model.run_operation(partial(operations.read_ahead, model))
            self.forget_old_tokenizers()

    def forget_old_tokenizers(self) -> None:
        """Free the tokenizers of unloaded models, except those that were used most recently."""
        # An update may have inherited its tokenizer from a folder that has since gone.
        holders = [
            model
            for model in self._models
            if model.status == "unloaded"
            and (version := model.versions.current) is not None
            and version.tokenizer is not None
            and not version.is_update
        ]
        for model in sorted(holders, key=lambda model: model.last_used)[:-_SPARE_TOKENIZERS]:
            model.current_model = model.versions.resolved.tokenizer = None

    async def sleep(self, parts: MemoryParts = ALL_MEMORY) -> None:
        await run_all(model.sleep(parts) for model in self._models)

    async def wake(self, parts: MemoryParts = ALL_MEMORY) -> None:
        """Load the models that were loaded, as far as they fit. The others wait for a request."""
        released = {
            model: model.released_footprint for model in self._models if model.released_footprint
        }
        chosen = self.cache.choose_that_fit(released) if self._models[1:] else self._models
        await run_all(
            model.wake(parts)
            if model in chosen
            else model.run_operation(partial(operations.allow_load, model, parts))
            for model in self._models
        )

    async def save_prefixes(self, seconds: float) -> None:
        await run_all(model.prefixes.save(seconds) for model in self._models if model.prefixes)

    def drain(self) -> None:
        """Take no more operations, and go on serving the requests that were accepted."""
        for model in self._models:
            model.machine.drain()

    def fail(self, error: BaseException) -> None:
        """End every request with this error. Only the first failure counts."""
        if not isinstance(error, LaunchError):
            logger.error("The operation broke off half done", exc_info=error)
            error = LaunchError(f"An operation broke off half done: {error!r}")
        if not self.failure.done():
            self.failure.set_result(self.cluster.explain(self._explain_bus_error(error)))
            for model in self._models:
                model.machine.apply(Event.FAIL)

    def _explain_bus_error(self, error: LaunchError) -> LaunchError:
        """Name the changed file, since a rank gets SIGBUS if a file that it maps is truncated."""
        if isinstance(error, RankKilledError) and error.signal is signal.SIGBUS:
            for version in (model.versions.current for model in self._models):
                try:
                    if version is not None and version.allocation is not None:
                        version.snapshot.weights.check_unchanged()
                except LaunchError as cause:
                    return LaunchError(f"{error} {cause}")
        return error

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def spawn_critical(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Spawn `work`, and end the server if it fails, since nothing else would notice."""
        task = self.spawn(work)
        task.add_done_callback(self._fail_if_raised)
        return task

    def _fail_if_raised(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    async def close(self) -> None:
        """End every request, whether waiting or running, and every task."""
        for model in self._models:
            model.machine.apply(Event.STOP)
        self.group.close()
        if self._proxy is not None:
            self._proxy.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.cluster.close(self.failure.result() if self.failure.done() else None)

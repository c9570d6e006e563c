"""Runs a model's start, updates, sleep and waking, and tells its state machine how each went.

The HTTP side sees it as a `ModelLifecycle`. A server's only model is its `Lifecycle` too.
"""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from launcher.checkpoint.options import CheckpointOptions, LoraOptions
from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup, RankKilledError
from launcher.ipc.ranks import Ranks
from launcher.lifecycle.states import FINAL_STATES, Event, State, StateMachine
from launcher.lifecycle.update import WeightVersions, check_update, replace_weights
from launcher.loading.options import LoadOptions, StartOptions
from launcher.loading.phases import LOAD, CheckpointLoader
from launcher.loading.start import Startup
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.timeline import Operation, Timeline
from server.errors import LaunchError, UnavailableError, UsageError
from server.frontend.engine_client import EngineClient
from server.frontend.lifecycle import (
    Admission,
    ModelStatus,
    PublicState,
    ServedModel,
    StartupReport,
)

if TYPE_CHECKING:
    from launcher.lifecycle.adapters import AdapterLoader

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ASLEEP = "The server is asleep. POST /resume_memory_occupation wakes it."
_STOPPING = "The server is shutting down."


class Supervisor:
    def __init__(
        self, options: StartOptions, group: RankGroup, *, origin: float, pause_timeout: float
    ) -> None:
        """`pause_timeout` is how long an update or a sleep waits for running requests."""
        self.name = options.served_model_name
        self.timeline = Timeline(origin)
        self.ranks = Ranks(group, self.timeline)
        self.failure: asyncio.Future[LaunchError] = asyncio.get_running_loop().create_future()
        self.current_model: ServedModel | None = None
        self.machine = StateMachine(self._on_new_state)
        self._pause_timeout = pause_timeout
        self._load = self._new_loader(options.checkpoint, options.load)
        if lora := options.checkpoint.lora:
            self._load.adapters = self._new_adapters(lora)
        self.adapters = self._load.adapters
        self.startup = Startup(options, self.ranks, self.timeline)
        self._versions = WeightVersions()
        self._ready_at: float | None = None
        self._operation_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def state(self) -> PublicState:
        return self.machine.row.public

    @property
    def status(self) -> ModelStatus:
        return self.machine.row.status

    @property
    def engine(self) -> EngineClient:
        return self.ranks.engine

    @property
    def models(self) -> Mapping[str, "Supervisor"]:
        return {self.name: self}

    def report(self) -> StartupReport:
        return StartupReport(
            state=self.state,
            mode=self.startup.mode,
            elapsed_s=self._ready_at or self.timeline.now(),
            phases=[span.report() for span in self.timeline.spans()],
        )

    async def model(self) -> ServedModel:
        is_admitted = await self.machine.admits(lambda row: row.requests)
        if not is_admitted or self.current_model is None:  # one may sleep before its first load
            raise UnavailableError(self._refusal())
        return self.current_model

    @asynccontextmanager
    async def use(self) -> AsyncIterator[ServedModel]:
        yield await self.model()

    async def flush_cache(self) -> None:
        (await self.model()).engine.flush_cache()

    async def start(self, front: list[Phase]) -> None:
        self.current_model = await self.startup.run(self._load, front)
        self._ready_at = self.timeline.now()
        self.machine.apply(Event.VERIFIED)

    async def run_deferred_work(self) -> None:
        """Do what the last load left for after ready. Requests are served meanwhile."""
        async with self._operation_lock:
            await self._do_deferred_work()

    async def update_weights(
        self,
        model_path: str,
        version: str | None = None,
        on_pause: Callable[[], None] = lambda: None,
    ) -> None:
        await self._operate(lambda: self._update(model_path, version, on_pause))

    async def sleep(self) -> None:
        await self._operate(self._sleep)

    async def wake(self) -> None:
        await self._operate(self._wake)

    def drain(self) -> None:
        """Take no more operations, and go on serving the requests that were accepted."""
        self.machine.apply(Event.DRAIN)

    def fail(self, error: LaunchError, event: Event = Event.FAIL) -> None:
        """End every request with this error. Only the first failure counts."""
        self.end(self.explain(error), event)

    def explain(self, error: LaunchError) -> LaunchError:
        """A rank gets SIGBUS when it reads a mapped file that has been truncated."""
        if isinstance(error, RankKilledError) and error.signal is signal.SIGBUS:
            try:
                self._load.checkpoint.weights.check_unchanged()
            except LaunchError as cause:
                return LaunchError(f"{error} {cause}")
        return error

    def end(self, error: LaunchError, event: Event) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            self.machine.apply(event)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """End every request, waiting or running, and every task."""
        self.machine.apply(Event.STOP)
        self.ranks.group.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _new_loader(self, source: CheckpointOptions, options: LoadOptions) -> CheckpointLoader:
        return CheckpointLoader(source, options, self.ranks)

    def _new_adapters(self, options: LoraOptions) -> "AdapterLoader":
        from launcher.lifecycle.adapters import AdapterLoader

        return AdapterLoader(options, self, self._operate, self._planned_load)

    async def _do_deferred_work(self) -> None:
        if self.machine.state is not State.SERVING:
            return
        try:
            if phase := self._load.take_deferred_phase():
                async with Orchestrator(self.timeline) as phases:
                    phases.start(phase)
                    await phases.finish()
        except LaunchError as error:
            self.fail(error)
        await self._drop_cache()

    async def _drop_cache(self) -> None:
        if self._load.options.drop_cache_after_load:
            with suppress(LaunchError):  # the model no longer needs the storage
                await self.startup.on_storage(self._load.checkpoint.weights.drop_cache)

    def _refusal(self) -> str:
        """What to tell a request that the current state refuses."""
        if self.failure.done():
            return str(self.failure.result())
        return _STOPPING if self.machine.state is State.STOPPED else _ASLEEP

    def _on_new_state(self) -> None:
        self.ranks.engine.set_admission(self.machine.row.sequences, self._refusal())

    async def _operate(self, operation: Callable[[], Awaitable[None]]) -> None:
        """Runs it in its own task, so that a client who disconnects cannot leave it half done."""

        async def run() -> None:
            if not await self.machine.admits(lambda row: row.operations):
                raise UnavailableError(_STOPPING)
            async with self._operation_lock:
                await self._do_deferred_work()  # an operation that was held may get here first
                if self.machine.row.operations is Admission.REFUSE:  # a drain began meanwhile
                    raise UnavailableError(_STOPPING)
                try:
                    await operation()
                except LaunchError as error:
                    logger.warning("%s", error)
                    raise
                except Exception as error:
                    if self.machine.can(Event.GAVE_UP):  # nothing else would end this state
                        logger.exception("The operation broke off half done")
                        self.fail(LaunchError(f"An operation broke off half done: {error!r}"))
                    raise

        task = self.spawn(run())
        # Reading the exception keeps asyncio from logging it when the client has gone.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        if self.machine.state in FINAL_STATES:
            raise UnavailableError(self._refusal())
        task.result()

    async def _planned_load(self) -> CheckpointLoader:
        return self._load

    def _successor(self, old: CheckpointLoader, model_path: str) -> CheckpointLoader:
        source = replace(
            old.source,
            model_path=model_path,
            revision=None,
            tokenizer_path=None,
            load_format="auto",
            dtype=old.plan.dtype,
        )
        new = self._new_loader(source, old.options)
        new.use_plain_reads()
        return new

    async def _check_update(self, new: CheckpointLoader, old: CheckpointLoader) -> None:
        self.timeline.forget(Operation.UPDATE, Operation.RESTORE)
        await check_update(new, old, self.startup)

    async def _update(
        self, model_path: str, version: str | None, on_pause: Callable[[], None]
    ) -> None:
        if not model_path.strip():
            raise UsageError(f"--model-path must be text that is not empty, not {model_path!r}.")
        old = await self._planned_load()
        new = self._successor(old, model_path)
        new.weight_version = self._versions.propose(version)
        await self._check_update(new, old)
        new.adapters = self.adapters
        if not self.machine.can(Event.UPDATE):  # the ranks do not hold the model
            new.let_go()
            self._load = new
            self._versions.accept(new.weight_version)
            logger.info("The weights of %r will be loaded with the model", model_path)
            return
        self.machine.apply(Event.UPDATE)
        on_pause()
        await self._wait_for_idle_engine(Operation.UPDATE)
        self._load, error = await replace_weights(new, old, self.startup, self.fail)
        if self.machine.can(Event.VERIFIED):  # not if the restore failed too
            self._serve_new_load()
        if error is not None:
            raise error
        self._versions.accept(new.weight_version)
        logger.info("Now serving the weights of %r", model_path)

    async def _sleep(self) -> None:
        if not self.machine.can(Event.SLEEP):
            return  # already asleep
        self.machine.apply(Event.SLEEP)
        await self._wait_for_idle_engine(Operation.SLEEP)
        self.machine.apply(Event.ENGINE_IDLE)
        await self._release()

    async def _wake(self) -> None:
        if not self.machine.can(Event.WAKE):
            return  # already awake
        try:
            await self.startup.on_storage(self._load.checkpoint.weights.check_unchanged)
        except LaunchError as error:
            raise LaunchError(f"{error} To take it as it is now, update the weights.") from error
        self.machine.apply(Event.WAKE)
        try:
            async with self.startup.phases(Operation.WAKE) as phases:
                self._load.schedule(phases, LOAD)
        except LaunchError as error:
            self.machine.apply(Event.GAVE_UP)
            await self._release()
            raise LaunchError(f"{error} The server stays asleep.") from error
        self._serve_new_load()
        logger.info("Awake")

    async def _wait_for_idle_engine(self, operation: Operation) -> None:
        """New sequences are held by now. A running one may never end, so this has a time limit."""
        engine, limit = self.ranks.engine, self._pause_timeout
        if engine.busy:
            logger.info("Waiting for running requests to finish")
        try:
            async with asyncio.timeout(limit), Orchestrator(self.timeline, operation) as phases:
                phases.start(Phase("pause", "front", lambda _: engine.wait_until_idle()))
                await phases.finish()
        except TimeoutError:
            self.machine.apply(Event.GAVE_UP)
            raise LaunchError(
                f"Requests were still running after {limit:g} s (--watchdog-timeout). "
                "End them with /abort_request, and try again."
            ) from None

    def _serve_new_load(self) -> None:
        """Call it once the load is verified."""
        self.current_model = self.startup.served_model(self._load)
        self.ranks.engine.weight_version = self._load.weight_version
        self.ranks.engine.flush_cache()
        self.machine.apply(Event.VERIFIED)
        self.spawn(self.run_deferred_work())

    async def _release(self) -> None:
        try:
            async with self.startup.phases(Operation.SLEEP) as phases:
                phases.start(Phase("release", "ranks", lambda p: self.ranks.call(m.Release(), p)))
        except LaunchError as error:
            self.fail(error)  # there is no model to go back to
            raise
        logger.info("Released the weights and the KV pool")

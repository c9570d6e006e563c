"""One model's lifecycle: which requests may use it, and when it is loaded and unloaded.

The HTTP side sees a `Model` as a `ModelLifecycle`, and the model cache sees it as a `CacheEntry`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from launcher import host
from launcher.cluster.interface import Work
from launcher.ipc.messages import Footprint
from launcher.ipc.ranks import ModelRanks
from launcher.lifecycle import operations
from launcher.lifecycle.idle import IdleTimer
from launcher.lifecycle.states import Event, State, StateMachine
from launcher.loading.loader import ModelLoader
from launcher.loading.options import ModelOptions
from launcher.loading.phases import Room
from launcher.tasks.timeline import Operation
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import ModelReport, ModelStatus, ServedModel

if TYPE_CHECKING:
    from launcher.lifecycle.adapters import ModelAdapters
    from launcher.lifecycle.model_set import ModelSet

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 30.0
_MAX_PROTECTED_SECONDS = 10.0
_SHUTTING_DOWN = "The server is shutting down."


class Model:
    """Invariants:
    - `current_model` changes only while no request is using the model. A request uses it from its
      admission until its last sequence has ended, so it sees one version throughout.
    - While an operation is pending, the model is neither loaded on demand nor evicted.
    """

    def __init__(self, server: "ModelSet", options: ModelOptions, ranks: ModelRanks) -> None:
        self.server, self.options, self.name = server, options, options.name
        self.ranks, self.engine, self.timeline = ranks, ranks.engine, ranks.timeline
        self.current_model: ServedModel | None = None
        self.machine = StateMachine(self._on_new_state)
        self.last_used = self.protected_until = 0.0
        self.released_footprint: Footprint | None = None  # if it was loaded when it was released
        self.adapters: ModelAdapters | None = None
        if options.checkpoint.lora:
            from launcher.lifecycle import adapters

            self.adapters = adapters.ModelAdapters(self, options.checkpoint.lora)
        adapter_loader = self.adapters.loader if self.adapters else None
        self.loader = ModelLoader(options, ranks, server.cluster, server.phases, adapter_loader)

        self._waiting_requests = self._submitting_requests = self._pending_operations = 0
        self._is_serving_request = False  # A health check's sequence does not count as a use.
        self._operation_lock = asyncio.Lock()
        self._has_unfinished_load = False
        self._finishing_load: asyncio.Task[None] | None = None
        self._loads = self._failed_loads = 0
        self._load_error: LaunchError | None = None
        self._load_began = self._retry_at = self._retry_seconds = 0.0
        self._idle_timer = IdleTimer(self, server.options.idle_timeout)
        self.engine.on_idle = self._on_change

    @property
    def status(self) -> ModelStatus:
        return self.machine.rules.status

    @property
    def is_loaded(self) -> bool:
        return self.status == "ready"

    @property
    def is_in_use(self) -> bool:
        return self._submitting_requests > 0 or self.engine.busy

    def report(self) -> ModelReport:
        return ModelReport(
            name=self.name,
            state=self.status,
            error=str(self._load_error) if self._load_error else None,
            loads=self._loads,
            failed_loads=self._failed_loads,
            phases=self.timeline.report(),
        )

    # Requests

    @asynccontextmanager
    async def use(self) -> AsyncIterator[ServedModel]:
        if self.machine.state is State.LOAD_FAILED and host.now() >= self._retry_at:
            self.machine.apply(Event.ALLOW_LOAD)
        self._waiting_requests += 1
        try:
            self._on_change()
            if not await self.machine.admits_request():
                raise UnavailableError(self._refusal())
            self._submitting_requests += 1
        finally:
            self._waiting_requests -= 1
            self._on_change()
        try:
            assert self.current_model is not None
            yield self.current_model
        finally:
            self._submitting_requests -= 1
            self._is_serving_request = True
            self._on_change()

    async def model(self) -> ServedModel:
        async with self.use() as model:
            return model

    async def flush_cache(self) -> None:
        if self.is_loaded:
            self.engine.flush_cache()

    def _refusal(self) -> str:
        """Return what to tell a request that the current state refuses."""
        if self.server.failure.done():
            return str(self.server.failure.result())
        if self.machine.state is State.STOPPED:
            return _SHUTTING_DOWN
        if self.machine.state is State.LOAD_FAILED:
            return (
                f"The model {self.name} failed to load, and will be tried again. {self._load_error}"
            )
        return f"The model {self.name} is asleep. POST /resume_memory_occupation wakes it."

    # Operations

    async def update_weights(
        self,
        model_path: str,
        version: str | None = None,
        on_pause: Callable[[], None] = lambda: None,
    ) -> None:
        await self.run_operation(partial(operations.update, self, model_path, version, on_pause))

    async def sleep(self) -> None:
        await self.run_operation(partial(operations.sleep, self))

    async def wake(self) -> None:
        await self.run_operation(partial(operations.wake, self))
        if self.status in ("unloaded", "failed"):  # It was not asleep, but a resume loads it too.
            await self.load_now()

    async def run_operation(self, operation: Callable[[], Awaitable[None]]) -> None:
        """Run an operation in a task of its own, so that no client can leave it half done."""
        task = self.server.spawn(self._take_turn(operation))
        # Reading the exception keeps asyncio from logging it when the client has gone.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        if self.machine.has_ended:
            raise UnavailableError(self._refusal())
        task.result()

    async def _take_turn(self, operation: Callable[[], Awaitable[None]]) -> None:
        self._pending_operations += 1
        try:
            async with self._operation_lock:
                if await self.machine.admits_operation():
                    await self.server.cache.wait_for_releases()
                    await self.finish_load()
                if not await self.machine.admits_operation():  # A drain may have begun meanwhile.
                    raise UnavailableError(_SHUTTING_DOWN)
                await self._run_or_fail(operation)
        finally:
            self._pending_operations -= 1
            self._idle_timer.postpone()
            self._on_change()

    async def _run_or_fail(self, operation: Callable[[], Awaitable[None]]) -> None:
        try:
            await operation()
        except LaunchError as error:
            logger.warning("%s", error)
            raise
        except Exception as error:
            if self.machine.can(Event.GAVE_UP) or self.machine.can(Event.VERIFIED):
                # Only the operation could have ended this state, so requests would wait for ever.
                logger.exception("The operation broke off half done")
                self.server.fail(LaunchError(f"An operation broke off half done: {error!r}"))
            raise

    async def perform(self, operation: Operation, **details: Any) -> None:
        """Run the operation's phases on every node."""
        index, is_loaded = self.ranks.model_index, self.is_loaded
        work = Work(operation=operation, model_index=index, is_loaded=is_loaded, **details)
        await self.loader.perform(work, self._make_room)

    async def ensure_planned(self) -> None:
        """Make the plan of a model that is not loaded, to compare an update or an adapter with."""
        if not self.is_loaded:
            await self.perform(Operation.PLAN)

    # Loading

    async def load(self, operation: Operation) -> LaunchError | None:
        """Load the model into the ranks. Return the error if that fails, and change no state."""
        await self.server.cache.wait_for_releases()
        self._load_began = host.now()
        try:
            await self.perform(operation)
        except LaunchError as error:
            return error
        except Exception as error:
            logger.exception("Loading %s broke off", self.name)
            return LaunchError(f"The load broke off: {error!r}")
        # Serving for as long as the load took keeps two busy models from only ever switching.
        self.last_used = now = host.now()
        self.protected_until = now + min(now - self._load_began, _MAX_PROTECTED_SECONDS)
        self._loads, self._load_error, self._retry_seconds = self._loads + 1, None, 0
        return None

    def end_load(self, error: LaunchError | None) -> None:
        """Serve the model after a start or a load on demand, or have it fail for a while."""
        if error is None:
            self.serve()
            return
        logger.error("%s failed to load. %s", self.name, error)
        self._failed_loads, self._load_error = self._failed_loads + 1, error
        seconds = max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS)
        self._retry_seconds = min(seconds, _MAX_RETRY_SECONDS)
        self._retry_at = host.now() + self._retry_seconds
        if self in self.server.cache.entries:
            self.release(Operation.UNLOAD)
        self.current_model = None
        self.machine.apply(Event.GAVE_UP)

    def retry_at_once(self) -> None:
        self._retry_at = 0

    async def load_now(self) -> None:
        """Load the model as a request would."""
        self.retry_at_once()
        try:
            await self.model()
        except UnavailableError as refusal:
            raise LaunchError(str(refusal)) from None

    def serve(self) -> None:
        """Admit requests to the current version, which `verify` has just passed."""
        version = self.loader.version
        self.current_model = version.served_model(self.name, self.engine)
        self.engine.weight_version = version.name
        self.engine.flush_cache()
        self.machine.apply(Event.VERIFIED)
        self._has_unfinished_load = True
        self.server.spawn(self.finish_load())

    async def finish_load(self) -> None:
        """Do what the last load has left for after ready. Requests are served meanwhile."""
        if self._has_unfinished_load and self.is_loaded and not self.machine.is_draining:
            self._has_unfinished_load = False
            self._finishing_load = self.server.spawn(self._run_deferred_work())
        if self._finishing_load is not None:
            await asyncio.wait([self._finishing_load])

    async def _run_deferred_work(self) -> None:
        try:
            await self.loader.run_deferred_work()
            await self.perform(Operation.FINISH_LOAD)
        except LaunchError as error:
            self.server.fail(error)

    async def read_ahead(self) -> None:
        """Read the config and the tokenizer. A failure only warns: the first request gets it."""

        async def read() -> None:
            if self.machine.state is State.UNLOADED and self.loader.current is None:
                logger.info("Reading the config and the tokenizer of %s", self.name)
                await self.perform(Operation.READ_AHEAD)

        with suppress(LaunchError, UnavailableError):
            await self.run_operation(read)

    async def _make_room(self, footprint: Footprint) -> Room:
        donor = await self.server.cache.reserve(self, footprint)
        self._load_began = host.now()
        reused = donor.loader.version.allocation if donor else None
        return Room(reused, is_shared=len(self.server.cache.entries) > 1)

    def _load_if_wanted(self) -> None:
        if self._waiting_requests and not self._pending_operations and self.machine.can(Event.LOAD):
            self.machine.apply(Event.LOAD)
            self.server.spawn(self._load_on_demand())

    async def _load_on_demand(self) -> None:
        began = host.now()
        logger.info("Loading %s", self.name)
        self.timeline.forget(Operation.LOAD)
        if (error := await self.load(Operation.LOAD)) is None:
            logger.info("Loaded %s in %.2f s", self.name, host.now() - began)
        self.end_load(error)

    # Eviction: see `CacheEntry`.

    @property
    def is_evictable(self) -> bool:
        is_wanted = self._waiting_requests or self._pending_operations
        return self.is_evicting or (self.machine.can(Event.EVICT) and not is_wanted)

    @property
    def is_idle(self) -> bool:
        return self.is_evictable and not self.is_in_use

    @property
    def is_evicting(self) -> bool:
        return self.machine.state is State.EVICTING

    def set_evicting(self, is_evicting: bool) -> None:
        if is_evicting != self.is_evicting:
            self.machine.apply(Event.EVICT if is_evicting else Event.GAVE_UP)

    def unload(self, reason: str, reuse_target: "Model | None" = None) -> None:
        logger.info("Unloading %s %s", self.name, reason)
        if self._finishing_load is not None:
            self._finishing_load.cancel()
        self.set_evicting(True)
        self.machine.apply(Event.IDLE)
        self.release(Operation.UNLOAD, reuse_target)
        self.server.forget_old_tokenizers()

    def release(
        self, operation: Operation, reuse_target: "Model | None" = None
    ) -> asyncio.Task[None]:
        """Queue the release of the model's memory in the ranks, behind any earlier releases."""
        cache = self.server.cache
        cache.remove(self)
        target = reuse_target.ranks.model_index if reuse_target else None
        cache.last_release = self.server.spawn(self._release(cache.last_release, operation, target))
        return cache.last_release

    async def _release(
        self, earlier: asyncio.Task[None] | None, operation: Operation, target: int | None
    ) -> None:
        if earlier is not None:
            await asyncio.wait([earlier])
        try:
            await self.perform(operation, reuse_target=target)
        except LaunchError as error:
            self.server.fail(error)  # Nobody knows any longer what the ranks hold.

    # Changes

    def _on_new_state(self) -> None:
        self.engine.set_admission(self.machine.rules.sequences, self._refusal())
        self.server.cluster.publish_state()
        self._on_change()

    def _on_change(self) -> None:
        """Start whatever a change of the state or of a count calls for. Change neither."""
        if self._is_serving_request:
            self.last_used, self._is_serving_request = host.now(), self.engine.busy
        self.server.cache.changed.notify()
        if self._waiting_requests and self.machine.can(Event.LOAD):
            asyncio.get_running_loop().call_soon(self._load_if_wanted)
        self._idle_timer.reset()

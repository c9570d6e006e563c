"""Admits one model's requests and operations, by the table in `states.py`.

The HTTP side sees a `Model` as a `ModelLifecycle`. `operations.py` has the steps of an update, a
release and a resume, and `loads.py` has those of a load.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from launcher import host
from launcher.cluster.interface import Work
from launcher.ipc.messages import Footprint
from launcher.ipc.ranks import ModelRanks
from launcher.lifecycle import operations
from launcher.lifecycle.idle import IdleTimer
from launcher.lifecycle.loads import ModelLoads
from launcher.lifecycle.states import RULES, Event, Gate, State, StateMachine
from launcher.loading.loader import ModelLoader
from launcher.loading.options import ModelOptions
from launcher.tasks.timeline import Operation
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import (
    ALL_MEMORY,
    LoadedVersion,
    MemoryParts,
    ModelReport,
    ModelStatus,
    ServedModel,
)

if TYPE_CHECKING:
    from launcher.lifecycle.adapters import ModelAdapters
    from launcher.lifecycle.model_set import ModelSet
    from launcher.lifecycle.prefixes import ModelPrefixes
    from launcher.lifecycle.trainer import ModelTrainer
    from launcher.loading.tower import GiveWay

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MODEL_PREFIXES = "launcher.lifecycle.prefixes:ModelPrefixes"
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
        self.last_used = 0.0  # by `host.now`
        self.released_footprint: Footprint | None = None  # if it was loaded when it was released
        self.adapters: ModelAdapters | None = None
        if options.checkpoint.lora:
            from launcher.lifecycle import adapters

            self.adapters = adapters.ModelAdapters(self, options.checkpoint.lora)
        adapter_loader = self.adapters.loader if self.adapters else None
        self.loader = ModelLoader(options, ranks, server.cluster, server.phases, adapter_loader)
        self.versions, self.loads = self.loader.versions, ModelLoads(self)
        self.prefixes: ModelPrefixes | None = None
        if options.ranks.prefix_store is not None:
            self.prefixes = resolve_name(_MODEL_PREFIXES)(self)

        self._waiting_requests = self._submitting_requests = self._pending_operations = 0
        self._is_serving_request = False  # A health check's sequence does not count as a use.
        self._operation_lock = asyncio.Lock()
        self._idle_timer = IdleTimer(self, server.options.idle_timeout)
        self.engine.on_idle = self._on_change

    @property
    def status(self) -> ModelStatus:
        return self.machine.rules.status

    @property
    def is_loaded(self) -> bool:
        """True if the ranks hold the model's storage, even if a gate keeps requests out."""
        return RULES[self.machine.state].status == "ready"

    @property
    def is_in_use(self) -> bool:
        return self._submitting_requests > 0 or self.engine.busy

    def report(self) -> ModelReport:
        return ModelReport(
            name=self.name,
            state=self.status,
            error=str(self.loads.error) if self.loads.error else None,
            loads=self.loads.successes,
            failed_loads=self.loads.failures,
            phases=self.timeline.report(),
            bottleneck=self.loader.monitor.report(),
        )

    # Requests

    @asynccontextmanager
    async def use(self) -> AsyncIterator[ServedModel]:
        if self.machine.state is State.LOAD_FAILED and host.now() >= self.loads.retry_at:
            self.machine.apply(Event.ALLOW_LOAD)
        self._waiting_requests += 1
        try:
            self._on_change()
            if not await self.machine.admits_request():
                raise UnavailableError(self.refusal())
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

    async def flush_cache(self) -> str | None:
        if self.prefixes and not self.machine.has_ended:
            await self.server.phases.wait("import", "join")
            return await self.prefixes.erase()
        if self.is_loaded:
            self.engine.flush_cache()
        return None

    def refusal(self) -> str:
        """Return what to tell a request that the current state refuses."""
        if self.server.failure.done():
            return str(self.server.failure.result())
        if self.machine.state is State.STOPPED:
            return _SHUTTING_DOWN
        if self.machine.state is State.LOAD_FAILED:
            return (
                f"The model {self.name} failed to load, and will be tried again. {self.loads.error}"
            )
        if self.machine.gates and RULES[self.machine.state].status != "sleeping":
            return " ".join(self.machine.gates.values())
        return f"The model {self.name} is asleep. POST /resume_memory_occupation wakes it."

    # Operations

    @cached_property
    def trainer(self) -> "ModelTrainer":
        from launcher.lifecycle.trainer import ModelTrainer

        return ModelTrainer(self)

    async def update_weights(
        self,
        model_path: str,
        version: str | None = None,
        on_pause: Callable[[], None] = lambda: None,
    ) -> LoadedVersion:
        return await self.run_operation(
            partial(operations.update, self, model_path, version, on_pause)
        )

    async def sleep(self, parts: MemoryParts = ALL_MEMORY) -> None:
        await self.run_operation(partial(operations.sleep, self, parts))

    async def wake(self, parts: MemoryParts = ALL_MEMORY) -> None:
        await self.run_operation(partial(operations.wake, self, parts))
        # A model that was not asleep is loaded too, unless a gate would hold this up.
        if self.status in ("unloaded", "failed") and not self.machine.gates:
            await self.load_now()

    async def run_operation(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run an operation in a task of its own, so that no client can leave it half done."""
        task = self.server.spawn(self._take_turn(operation))
        # Reading the exception keeps asyncio from logging it when the client has gone.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        if self.machine.has_ended:
            raise UnavailableError(self.refusal())
        return task.result()

    async def _take_turn(self, operation: Callable[[], Awaitable[T]]) -> T:
        self._pending_operations += 1
        try:
            async with self._operation_lock:
                if await self.machine.admits_operation():
                    await self.server.cache.wait_for_releases()
                    await self.loads.finish_deferred_work()
                if not await self.machine.admits_operation():  # A drain may have begun meanwhile.
                    raise UnavailableError(_SHUTTING_DOWN)
                return await self._run_or_fail(operation)
        finally:
            self._pending_operations -= 1
            self._idle_timer.postpone()
            self._on_change()

    async def _run_or_fail(self, operation: Callable[[], Awaitable[T]]) -> T:
        try:
            return await operation()
        except LaunchError as error:
            logger.warning("%s", error)
            raise
        except Exception as error:
            if self.machine.can(Event.GAVE_UP) or self.machine.can(Event.VERIFIED):
                # Only the operation could have ended this state, so requests would wait for ever.
                self.server.fail(error)
            raise

    async def perform(
        self, operation: Operation, give_way: "GiveWay | None" = None, **details: Any
    ) -> None:
        """Run the operation's phases on every node."""
        work = Work(
            operation=operation,
            model_index=self.ranks.model_index,
            is_loaded=self.is_loaded,
            lacks_weights=Gate.NO_WEIGHTS in self.machine.gates,
            has_pools=Gate.NO_POOLS not in self.machine.gates,
            **details,
        )
        try:
            if self.prefixes and operation is Operation.UNLOAD:
                await self.prefixes.close()
            await self.loader.perform(work, self.loads.make_room, give_way)
        finally:
            if self.adapters:
                self.adapters.unload_rejected()

    async def ensure_planned(self) -> None:
        """Make the plan of a model that is not loaded, to compare an update or an adapter with."""
        if not self.is_loaded:
            await self.perform(Operation.PLAN)

    async def load_now(self) -> None:
        """Load the model as a request would, even if it has just failed to load."""
        self.loads.retry_at = 0
        try:
            await self.model()
        except UnavailableError as refusal:
            raise LaunchError(str(refusal)) from None

    # Eviction

    @property
    def is_evictable(self) -> bool:
        """True if the model is loaded, and no operation or held request is about to use it."""
        is_wanted = self._waiting_requests or self._pending_operations or self.is_pinned
        return self.is_evicting or (self.machine.can(Event.EVICT) and not is_wanted)

    @property
    def is_pinned(self) -> bool:
        """True if a trainer is using the model, or its weights exist only in the ranks."""
        version = self.versions.current
        return bool(self.machine.gates) or (version is not None and version.sent_id is not None)

    @property
    def is_idle(self) -> bool:
        return self.is_evictable and not self.is_in_use

    @property
    def is_evicting(self) -> bool:
        return self.machine.state is State.EVICTING

    def set_evicting(self, is_evicting: bool) -> None:
        """Hold new requests, so that the model becomes idle, or admit them again."""
        if is_evicting != self.is_evicting:
            self.machine.apply(Event.EVICT if is_evicting else Event.GAVE_UP)

    def unload(self, reason: str, reuse_target: "Model | None" = None) -> None:
        """Free an idle model's memory, or hand its storage and graphs to `reuse_target`."""
        logger.info("Unloading %s %s", self.name, reason)
        self.loads.cancel_deferred_work()
        self.set_evicting(True)
        self.machine.apply(Event.IDLE)
        self.server.cache.release(self, Operation.UNLOAD, reuse_target)
        self.server.forget_old_tokenizers()

    # Changes

    def _on_new_state(self) -> None:
        if self.prefixes and self.machine.state is State.SERVING and not self.machine.gates:
            self.prefixes.open(self.versions.resolved)
        self.engine.set_admission(self.machine.rules.sequences, self.refusal())
        self.server.cluster.publish_state()
        self._on_change()

    def _on_change(self) -> None:
        """React to a new state or count. Callers are mid-change, so a load is only scheduled."""
        if self._is_serving_request:
            self.last_used, self._is_serving_request = host.now(), self.engine.busy
        self.server.cache.changed.notify()
        if self._waiting_requests and self.machine.can(Event.LOAD):
            asyncio.get_running_loop().call_soon(self._load_if_wanted)
        self._idle_timer.reset()

    def _load_if_wanted(self) -> None:
        if self._waiting_requests and not self._pending_operations and self.machine.can(Event.LOAD):
            self.machine.apply(Event.LOAD)
            self.server.spawn_critical(self.loads.load_on_demand())

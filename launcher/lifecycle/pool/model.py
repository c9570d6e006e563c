"""A model that is loaded when a request asks for it, and unloaded when idle or in the way."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from launcher import host
from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.pool.loading import Loading
from launcher.lifecycle.states import Event, State
from launcher.lifecycle.supervisor import Supervisor
from launcher.loading.options import StartOptions
from launcher.loading.phases import CheckpointLoader
from launcher.tasks.orchestrator import Orchestrator
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import ModelReport, ServedModel

if TYPE_CHECKING:
    from launcher.lifecycle.pool.pool import ModelPool

logger = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 1.0, 30.0  # seconds; the wait doubles with each failure
_LONGEST_TURN = 10.0  # seconds
_RECHECK_IDLE = 30.0  # seconds until files that could not be had are looked for again


class PooledModel(Supervisor):
    """A request uses it from its admission until its last sequence has ended."""

    def __init__(self, pool: "ModelPool", options: StartOptions, group: RankGroup) -> None:
        super().__init__(options, group, origin=pool.origin, pause_timeout=pool.pause_timeout)
        self.last_used = self.turn_ends = 0.0
        self.slept_loaded = False
        self._pool, self._room = pool, pool.room
        self._listed_load = self._load
        self._loading = Loading(self._load, self.startup, self.ranks, pool.options.shares)
        self._held = self._admitted = self._operations = 0  # admitted ones have yet to submit
        self._has_served = False  # since `last_used`; a health check's sequence does not count
        self._loads = self._failed_loads = 0
        self._error: LaunchError | None = None  # of the last load
        self._retry_at = self._retry_wait = 0.0
        self._load_task: asyncio.Task[None] | None = None
        self._deferred: set[asyncio.Task[Any]] = set()
        self._why_kept, self._kept_until = "", 0.0  # though it is idle
        self._idle_timer: asyncio.TimerHandle | None = None
        self.ranks.engine.on_idle = self._on_change

    def describe(self) -> ModelReport:
        return ModelReport(
            name=self.name,
            state=self.status,
            error=str(self._error) if self._error else None,
            loads=self._loads,
            failed_loads=self._failed_loads,
            phases=self.report()["phases"],
        )

    @asynccontextmanager
    async def use(self) -> AsyncIterator[ServedModel]:
        if self.machine.state is State.LOAD_FAILED and host.now() >= self._retry_at:
            self.machine.apply(Event.OFFER)
        self._held += 1
        try:
            self._on_change()
            model = await super().model()
            self._admitted += 1
        finally:
            self._held -= 1
            self._on_change()
        try:
            yield model
        finally:
            self._admitted -= 1
            self._has_served = True
            self._on_change()

    async def model(self) -> ServedModel:
        async with self.use() as model:
            return model

    async def flush_cache(self) -> None:
        if self.status == "ready":  # any other has no cache, and is not loaded for this
            self.ranks.engine.flush_cache()

    async def wake(self) -> None:
        await self.offer()
        await self.load_now()

    async def load_now(self) -> None:
        """As a request would."""
        try:
            await self.model()
        except UnavailableError as refusal:
            raise LaunchError(str(refusal)) from None

    async def offer(self) -> None:
        """From here on a request loads it."""

        async def run() -> None:
            self.slept_loaded = False
            if self.machine.can(Event.OFFER):
                self.machine.apply(Event.OFFER)

        await self._operate(run)

    async def prepare(self) -> None:
        """A failure only warns. The first request tries again, and gets the error."""

        async def run() -> None:
            if self.status == "unloaded" and not self.timeline.spans():
                logger.info("Reading the config and the tokenizer of %s", self.name)
                await self._loading.prepare()

        with suppress(LaunchError, UnavailableError):
            await self._operate(run)
        self._pool.forget_old_tokenizers()

    async def run_deferred_work(self) -> None:
        """Unloading cuts it short."""
        self._deferred.add(task := self.spawn(super().run_deferred_work()))
        task.add_done_callback(self._deferred.discard)
        await asyncio.wait([task])

    def fail(self, error: LaunchError, event: Event = Event.FAIL) -> None:
        self._pool.fail(error, event)

    def forget_tokenizer(self) -> None:
        self.current_model = None
        if not self.is_updated:
            self.startup.tokenizer = None

    @property
    def is_updated(self) -> bool:
        """Its tokenizer is then from a folder that may since have gone, or hold another's."""
        return self._load is not self._listed_load

    # What the room needs: see `Tenant`.

    @property
    def may_leave(self) -> bool:
        return self.is_yielding or (
            self.machine.can(Event.YIELD) and not self._held and not self._operations
        )

    @property
    def is_idle(self) -> bool:
        return self.may_leave and not self._admitted and not self.ranks.engine.busy

    @property
    def is_yielding(self) -> bool:
        return self.machine.can(Event.UNLOAD)

    def set_yielding(self, yielding: bool) -> None:
        if yielding != self.is_yielding:
            self.machine.apply(Event.YIELD if yielding else Event.GAVE_UP)
            if not yielding:
                self.spawn(self.run_deferred_work())

    def unload(self, reason: str, heir: "PooledModel | None" = None) -> None:
        """It waits for nothing: the ranks take their tasks in order."""
        logger.info("Unloading %s %s", self.name, reason)
        for task in self._deferred:
            task.cancel()
        self.spawn(self._let_go(m.HandOver(heir.ranks.slot) if heir else m.Release()))
        self._room.leave(self)
        self.set_yielding(True)
        self.machine.apply(Event.UNLOAD)
        self._pool.forget_old_tokenizers()

    # Loading

    async def load(self, start: Orchestrator | None = None) -> LaunchError | None:
        """Pass the result to `end_load`."""
        began = host.now()

        async def claim(footprint: m.Footprint) -> m.Allocation | None:
            nonlocal began
            donor = await self._room.claim(self, footprint, f"to make room for {self.name}")
            began = host.now()
            return donor._load.allocation if donor else None

        def has_neighbours() -> bool:
            return any(each is not self for each in self._room.tenants)

        try:
            await self._loading.run(self._load, start, claim, has_neighbours)
        except LaunchError as error:
            return error
        except Exception as error:
            logger.exception("Loading %s broke off", self.name)
            return LaunchError(f"The load broke off: {error!r}")
        # A turn as long as the load keeps two busy models from spending all the time on switches.
        self.turn_ends = host.now() + min(host.now() - began, _LONGEST_TURN)
        return None

    def end_load(self, error: LaunchError | None) -> None:
        self._error, self.last_used = error, host.now()
        if error is None:
            self._loads, self._retry_wait = self._loads + 1, 0
            self._serve_new_load()
            return
        logger.error("%s failed to load. %s", self.name, error)
        self._failed_loads += 1
        self._retry_wait = min(max(2 * self._retry_wait, _FIRST_RETRY), _LAST_RETRY)
        self._retry_at = host.now() + self._retry_wait
        if self in self._room.tenants:
            self.spawn(self._let_go(m.Release()))
            self._room.leave(self)
        self.forget_tokenizer()
        self.machine.apply(Event.GAVE_UP)

    async def _load_on_demand(self) -> None:
        began = host.now()
        logger.info("Loading %s", self.name)
        self.timeline.forget(Operation.LOAD)
        if (error := await self.load()) is None:
            logger.info("Loaded %s in %.2f s", self.name, host.now() - began)
        self.end_load(error)

    async def _let_go(self, task: m.Release | m.HandOver) -> None:
        try:
            await self.ranks.call(task, Progress())
        except LaunchError as error:
            self.fail(error)  # no one knows any more what the ranks hold

    async def _release_if_idle(self, timeout: float) -> None:
        try:
            await self.startup.on_storage(self._load.checkpoint.weights.check_unchanged)
        except LaunchError as error:  # as when an update's files were deleted afterwards
            if str(error) != self._why_kept:
                logger.warning(
                    "%s stays loaded, since the ranks hold its only copy: %s", self.name, error
                )
            # A store or a mount may be out of reach only for a while.
            self._why_kept, self._kept_until = str(error), host.now() + _RECHECK_IDLE
            self._on_change()
            return
        self._why_kept = ""
        if self.is_idle and host.now() - self.last_used >= timeout:
            self.unload(f"after {timeout:g} s without a request")
        else:
            self._on_change()

    def _on_change(self) -> None:
        """Follows each change of the state or of a count. It starts work, and changes neither."""
        if self._has_served:
            self.last_used, self._has_served = host.now(), self.ranks.engine.busy
        self._room.notify()
        if self._held:
            asyncio.get_running_loop().call_soon(self._load_if_wanted)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if (timeout := self._pool.options.idle_timeout) and self.is_idle:
            self._idle_timer = asyncio.get_running_loop().call_later(
                max(self.last_used + timeout, self._kept_until) - host.now(),
                lambda: self.spawn(self._release_if_idle(timeout)),
            )

    def _load_if_wanted(self) -> None:
        if self._held and not self._operations and self.machine.can(Event.LOAD):
            self.machine.apply(Event.LOAD)
            self.spawn(self._load_on_demand())

    # The operations of a model that may not be loaded

    def _on_new_state(self) -> None:
        super()._on_new_state()
        self._on_change()

    def _refusal(self) -> str:
        if self.failure.done() or self.machine.state is State.STOPPED:
            return super()._refusal()
        if self.status == "failed":
            return f"The model {self.name} failed to load, and will be tried again. {self._error}"
        return f"The model {self.name} is asleep. POST /resume_memory_occupation wakes it."

    async def _operate(self, operation: Callable[[], Awaitable[None]]) -> None:
        """While one is pending, the model is neither loaded nor told to yield."""
        self._operations += 1
        try:
            await super()._operate(operation)
        finally:
            self._operations -= 1
            self.last_used = host.now()
            self._on_change()

    async def _planned_load(self) -> CheckpointLoader:
        await self._loading.plan(self._load)
        return self._load

    async def _update(
        self, model_path: str, version: str | None, on_pause: Callable[[], None]
    ) -> None:
        await super()._update(model_path, version, on_pause)
        if self not in self._room.tenants:  # the new files may be quantized in another way
            self._loading.forget_footprint()
            self._retry_at = 0

    async def _sleep(self) -> None:
        if self in self._room.tenants:
            await super()._sleep()
            self.slept_loaded = True
            self._room.leave(self)
        elif self.machine.can(Event.SLEEP):
            self.machine.apply(Event.SLEEP)

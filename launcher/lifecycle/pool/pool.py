"""A server's models when they come and go. The service and the HTTP side see it as one."""

import asyncio
from collections.abc import Awaitable, Iterable

from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.pool.model import PooledModel
from launcher.lifecycle.pool.room import Room
from launcher.lifecycle.states import Event
from launcher.loading.options import PoolOptions
from launcher.tasks.orchestrator import Phase
from server.errors import LaunchError
from server.frontend.lifecycle import PublicState, StartupReport

_SPARE_TOKENIZERS = 4  # of models that are not loaded; a large one takes 100 MB


class ModelPool:
    def __init__(
        self, options: PoolOptions, group: RankGroup, *, origin: float, pause_timeout: float
    ) -> None:
        self.options, self.origin, self.pause_timeout = options, origin, pause_timeout
        self.room = Room[PooledModel](options.max_loaded)
        self.models = {o.served_model_name: PooledModel(self, o, group) for o in options.models}
        # The server's start is the first model's, and all the models fail or stop together.
        self._first = first = next(iter(self.models.values()))
        self.timeline, self.ranks, self.machine = first.timeline, first.ranks, first.machine
        self.failure, self.spawn = first.failure, first.spawn
        self._ready_at: float | None = None

    @property
    def state(self) -> PublicState:
        """The server sleeps only when every model does."""
        states = (model.state for model in self.models.values())
        return next((state for state in states if state != "sleeping"), "sleeping")

    def report(self) -> StartupReport:
        report = self._first.report()
        report["state"], report["elapsed_s"] = self.state, self._ready_at or self.timeline.now()
        report["models"] = [model.describe() for model in self.models.values()]
        return report

    async def start(self, front: list[Phase]) -> None:
        """Loads the first model. If that fails, a server that has others goes on."""
        first, *others = self.models.values()
        async with first.startup.begin(front) as start:
            error = await first.load(start)
            if error is not None and not others:
                raise error
        self._ready_at = self.timeline.now()
        for model in others:
            model.machine.apply(Event.OFFER)
        first.end_load(error)

    async def run_deferred_work(self) -> None:
        await self._first.run_deferred_work()
        if self.options.loads_each:
            for model in self.models.values():
                await model.load_now()
                await model.run_deferred_work()
        else:
            self.spawn(self._prepare_next_models())

    async def _prepare_next_models(self) -> None:
        """A tokenizer takes as long to load as small weights, and holds the GIL meanwhile."""
        for model in list(self.models.values())[1 : 1 + _SPARE_TOKENIZERS]:
            await self.room.wait_until_idle()
            await model.prepare()

    async def sleep(self) -> None:
        await _all(model.sleep() for model in self.models.values())

    async def wake(self) -> None:
        """Loads the models that were loaded, and leaves the others to their next request."""
        models = self.models.values()
        await _all(m.wake() if m.slept_loaded or len(models) == 1 else m.offer() for m in models)

    def drain(self) -> None:
        for model in self.models.values():
            model.drain()

    def fail(self, error: LaunchError, event: Event = Event.FAIL) -> None:
        for model in self.room.tenants:
            error = model.explain(error)
        for model in self.models.values():
            model.end(error, event)

    async def close(self) -> None:
        for model in self.models.values():  # before any load is cancelled and lets another begin
            model.machine.apply(Event.STOP)
        await asyncio.gather(*(model.close() for model in self.models.values()))

    def forget_old_tokenizers(self) -> None:
        """Those of the last few models stay, so that a switch back need not load one."""
        models = (model for model in self.models.values() if not model.is_updated)
        kept = [m for m in models if m.startup.tokenizer and m.status == "unloaded"]
        for model in sorted(kept, key=lambda model: model.last_used)[:-_SPARE_TOKENIZERS]:
            model.forget_tokenizer()


async def _all(operations: Iterable[Awaitable[None]]) -> None:
    """One that is refused keeps no other from its end."""
    for outcome in await asyncio.gather(*operations, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome

"""The model's life: the start, updates, sleep and waking. It is the HTTP side's `Lifecycle`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from launcher import messages as m
from launcher.boot import Booted
from launcher.orchestrator import Orchestrator, Phase, in_thread
from launcher.phases import LOAD, Load
from launcher.progress import Progress
from launcher.ranks import Ranks
from launcher.startup import Startup, served_model
from launcher.timeline import Timeline
from launcher.update import check_update, replace_weights
from server.errors import LaunchError, UnavailableError
from server.lifecycle import ServedModel, StartupReport, State

logger = logging.getLogger(__name__)

_ASLEEP = "The server has released its memory. POST /resume_memory_occupation wakes it."


class Supervisor:
    def __init__(self, booted: Booted) -> None:
        self.timeline = Timeline(booted.origin)
        self.ranks = Ranks(booted.ranks, self.timeline, self.fail)
        self.failure: asyncio.Future[LaunchError] = asyncio.get_running_loop().create_future()
        self.current_model: ServedModel | None = None
        self._booted = booted
        self._load = Load(booted.settings, self.ranks, booted.memory)
        self._startup = Startup(booted, self._load, self.ranks, self.timeline)
        self._state: State = "starting"
        self._refusal: str | None = None  # why there will be no more generating
        self._decided = asyncio.Event()  # clear while requests should wait for a start
        self._ready_at: float | None = None
        self._turn = asyncio.Lock()  # one operation on the weights at a time
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def state(self) -> State:
        return self._state

    def report(self) -> StartupReport:
        return StartupReport(
            state=self._state,
            mode=self._startup.mode,
            elapsed_s=self._ready_at or self.timeline.now(),
            phases=[span.report() for span in self.timeline.spans()],
        )

    async def model(self) -> ServedModel:
        await self._decided.wait()
        if self._refusal or self._state == "sleeping" or self.current_model is None:
            raise UnavailableError(self._refusal or _ASLEEP)
        return self.current_model

    async def start(self, front: list[Phase]) -> None:
        self.current_model = await self._startup.run(front)
        self._ready_at = self.timeline.now()
        self._enter("ready")

    async def settle(self) -> None:
        """Finish what the last load put off. Requests are served meanwhile."""
        async with self._turn:
            if self._state == "ready":
                await self._settle()

    async def update_weights(self, model_path: str) -> None:
        await self._operate(lambda: self._update(model_path))

    async def sleep(self) -> None:
        await self._operate(self._sleep)

    async def wake(self) -> None:
        await self._operate(self._wake)

    def drain(self) -> None:
        self._enter("draining")

    def refuse(self, reason: str) -> None:
        """End every request, waiting or running, with this error."""
        self._refusal = self._refusal or reason
        self.ranks.engine.refuse(self._refusal)
        self._decided.set()

    def fail(self, error: LaunchError) -> None:
        if self.failure.done():
            return
        if "SIGBUS" in str(error):  # what touching a mapped file past its new end looks like
            try:
                self._load.checkpoint.check_unchanged()
            except LaunchError as cause:
                error = LaunchError(f"{error} {cause}")
        self._state = "failed"
        self.failure.set_result(error)
        self.refuse(str(error))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that `close` ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self.ranks.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _enter(self, state: State) -> None:
        if self._state not in ("draining", "failed"):
            self._state = state
            if state == "starting":
                self._decided.clear()
            elif state != "draining":
                self._decided.set()

    async def _operate(self, operation: Callable[[], Awaitable[None]]) -> None:
        """In a task of its own, so that a client who hangs up cannot leave it half done."""

        async def run() -> None:
            await self._decided.wait()
            async with self._turn:
                try:
                    await operation()
                except LaunchError as error:
                    logger.warning("%s", error)
                    raise

        task = self.spawn(run())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        if task.cancelled() or self._refusal:
            raise UnavailableError(self._refusal or "The server is stopping.")
        task.result()

    async def _settle(self) -> None:
        try:
            if phase := self._load.settling():
                await self._run_alone(phase)
            if self._booted.settings.weight_loader_drop_cache_after_load:
                await in_thread(self._load.checkpoint.drop_cache)
        except LaunchError as error:
            self.fail(error)

    async def _update(self, model_path: str) -> None:
        if self._state != "ready" or self.current_model is None:
            raise LaunchError(f"The weights cannot be updated while the server is {self._state}.")
        old = self._load
        settings = replace(
            old.settings,
            model_path=model_path,
            revision=None,
            tokenizer_path=None,
            dtype=old.plan.dtype,
        )
        new = Load(settings, self.ranks, self._booted.memory)
        await check_update(new, old, self._startup)
        await self.ranks.engine.pause()
        self._load, refusal = await replace_weights(new, old, self._startup, self.fail)
        if not self._refusal:
            model = self.current_model
            self.current_model = served_model(model.name, self._load, self.ranks, model.tokenizer)
            self.ranks.engine.flush_cache()
            self.ranks.engine.resume()
            self.spawn(self.settle())
        if refusal is not None:
            raise refusal
        logger.info("Now serving the weights of %r", model_path)

    async def _sleep(self) -> None:
        if self._state != "ready":
            return
        self._enter("sleeping")
        await self.ranks.engine.pause()
        self.ranks.engine.refuse(_ASLEEP)

        async def release(progress: Progress) -> None:
            await self.ranks.call(m.Release(), progress)

        try:
            async with self._startup.phases("") as phases:
                phases.start(Phase("release", "ranks", release))
        except LaunchError as error:
            self.fail(error)
        logger.info("Released the weights and the KV pool")

    async def _wake(self) -> None:
        if self._state != "sleeping":
            return
        await in_thread(self._load.checkpoint.check_unchanged)
        self._enter("starting")
        try:
            async with self._startup.phases("wake.") as phases:
                self._load.schedule(phases, LOAD)
        except LaunchError as error:
            self.fail(error)
            raise
        self.ranks.engine.resume()
        self._enter("ready")
        self.spawn(self.settle())
        logger.info("Awake")

    async def _run_alone(self, phase: Phase) -> None:
        async with Orchestrator(self.timeline) as phases:
            phases.start(phase)
            await phases.finish()

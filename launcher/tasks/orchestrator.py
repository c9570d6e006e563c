"""Runs phases as their dependencies finish. When one fails, all are cancelled."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Executor, Operation, Span, Timeline
from server.errors import LaunchError

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Phase:
    name: str
    executor: Executor
    run: Callable[[Progress], Awaitable[object]]
    optional: bool = False  # its failure only warns, and it is cancelled once the others are done
    deadline: Deadline = Deadline.OPERATION
    started_at: float | None = None  # for work that began before there was an orchestrator


class Orchestrator:
    """Phases may be added while others run. None outlives the `async with` block."""

    def __init__(self, timeline: Timeline, operation: Operation = Operation.START) -> None:
        self._timeline, self.operation = timeline, operation
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._spans: dict[str, Span] = {}
        self._required: list[str] = []
        self._on_exit: list[Callable[[bool], None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self._tasks.clear()  # their tracebacks lead back here, and the front seldom collects cycles
        for span in self._spans.values():
            if span.state == "pending":
                span.state = "cancelled"
        for callback in self._on_exit:
            callback(exception[0] is not None)

    def on_exit(self, callback: Callable[[bool], None]) -> None:
        """It is told whether the run has failed."""
        self._on_exit.append(callback)

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def start(self, phase: Phase, after: Iterable[str] = ()) -> None:
        """A dependency that this run does not have, such as a download, counts as met."""
        names = [name for name in after if name in self._tasks]
        label, earlier = self.operation.value + phase.name, [self._spans[n] for n in names]
        span = Span(label, self.operation, phase.executor, phase.deadline, earlier)
        self._timeline.add(span)
        self._spans[phase.name] = span
        waits = [self._tasks[name] for name in names]
        self._tasks[phase.name] = asyncio.create_task(self._run(phase, span, waits))
        if not phase.optional:
            self._required.append(phase.name)

    def follow(self, other: "Orchestrator", name: str) -> None:
        """Lets phases wait for one of another run, which goes on if this run fails."""

        async def wait() -> None:
            await asyncio.shield(other._tasks[name])

        self._tasks[name], self._spans[name] = asyncio.create_task(wait()), other._spans[name]

    def guard(self, watch: Coroutine[Any, Any, None]) -> None:
        """If `watch` raises, the run fails as if a phase had."""
        self._tasks[""] = asyncio.create_task(watch)

    async def finish(self, *names: str) -> None:
        """Wait for those phases, or for all that are required. Raises the first failure of any."""
        wanted = [self._tasks[name] for name in names or self._required]
        while True:
            for task in self._tasks.values():
                if task.done():
                    task.result()
            if all(task.done() for task in wanted):
                return
            unfinished = [task for task in self._tasks.values() if not task.done()]
            await asyncio.wait(unfinished, return_when=asyncio.FIRST_COMPLETED)

    async def _run(self, phase: Phase, span: Span, waits: list[asyncio.Task[None]]) -> None:
        for task in waits:
            await task
        span.state, span.start = "running", phase.started_at or self._timeline.now()
        try:
            await phase.run(span.progress)
            span.state = "done"
        except BaseException as error:
            span.state = "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"
            span.progress.cancelled.set()
            if not (phase.optional and isinstance(error, OSError | LaunchError)):
                raise
            logger.warning("%s stopped, which costs only time: %s", span.name, error)
        finally:
            span.end = self._timeline.now()


async def in_thread(function: Callable[..., T], *args: object) -> T:
    """Unlike `asyncio.to_thread`, a thread stuck in a read delays neither the loop nor the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run(result: concurrent.futures.Future[T]) -> None:
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)
            del result  # or the error's traceback would make a cycle

    threading.Thread(target=run, args=(future,), daemon=True).start()
    return await asyncio.wrap_future(future)

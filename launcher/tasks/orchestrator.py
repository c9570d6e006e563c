"""Runs the phases of a graph concurrently, each as soon as its dependencies have finished."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Executor, Operation, Span, Timeline
from server.errors import LaunchError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Graph = Mapping[str, tuple[str, ...]]  # each phase's name, and the phases that it waits for


@dataclass(frozen=True)
class Phase:
    executor: Executor
    run: Callable[[Progress], Awaitable[object]]
    deadline: Deadline = Deadline.OPERATION
    optional: bool = False  # its failure only warns, and it is cancelled once the others are done
    label: str | None = None  # shown in place of the phase's name
    started_at: float | None = None  # for work that began before the orchestrator existed


class Orchestrator:
    """One run of a graph. Leaving the `async with` block waits for all of its required phases.

    Invariants:
    - A phase begins only when every dependency has finished or has been skipped. The order of the
      calls to `start` therefore does not matter.
    - A name that the graph does not declare is an error, and so is a phase that is never started.
    - The first failure cancels the other phases, and no phase outlives the block.
    """

    def __init__(
        self,
        timeline: Timeline,
        operation: Operation,
        graph: Graph,
        parent: "Orchestrator | None" = None,
    ) -> None:
        """`graph` may depend on the phases of `parent`, which go on if this run fails."""
        self._timeline, self._operation, self._parent = timeline, operation, parent
        self._dependencies: dict[str, list[str]] = {name: [] for name in graph}
        self._finished = {name: asyncio.Event() for name in graph}
        self._spans: dict[str, Span] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._required: list[str] = []
        self.add_edges(graph)

    @property
    def has_finished(self) -> bool:
        return all(finished.is_set() for finished in self._finished.values())

    async def __aenter__(self) -> Self:
        if self._parent is not None:
            self.guard(self._parent.wait())
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                if unstarted := [name for name in self._finished if self._is_unstarted(name)]:
                    raise RuntimeError(f"The phases {unstarted} were neither started nor skipped.")
                await self.wait()
        finally:
            # A failed task's traceback refers to this object, and the front seldom collects cycles.
            tasks, self._tasks, self._required = self._tasks, [], []
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            tasks.clear()
            for span in self._spans.values():
                if span.state == "pending":
                    span.state = "cancelled"
            if self._timeline.on_operation_end is not None:
                self._timeline.on_operation_end(self._operation, list(self._spans.values()))

    def start(self, phases: Mapping[str, Phase | None]) -> None:
        """Schedule the phases. A phase that is None is not needed in this run, and is skipped."""
        for name, phase in phases.items():
            if phase is None:
                self.skip(name)
                continue
            if not self._is_unstarted(name):
                raise RuntimeError(f"The phase {name} was already started or skipped.")
            label = self._operation.prefix + (phase.label or name)
            span = self._spans[name] = Span(label, self._operation, phase.executor, phase.deadline)
            self._timeline.add(span)
            self._tasks.append(asyncio.create_task(self._run(name, phase, span)))
            if not phase.optional:
                self._required.append(name)

    async def run(self, name: str, phase: Phase) -> Any:
        """Run one phase, and return its result."""
        self.start({name: phase})
        task = self._tasks[-1]
        await self.wait(name)
        return task.result()

    def skip(self, *names: str) -> None:
        """Count phases that have not begun as finished, and leave them out of the timeline."""
        for name in names:
            self._check_not_begun(name)
            self._finished[name].set()
            if span := self._spans.pop(name, None):
                self._timeline.remove(span)

    def add_edges(self, edges: Graph) -> None:
        """Give more dependencies to phases that have not begun."""
        for name, dependencies in edges.items():
            self._check_not_begun(name)
            for dependency in dependencies:
                self._owner_of(dependency)
            self._dependencies[name] += dependencies

    def guard(self, watch: Coroutine[Any, Any, None]) -> None:
        """Run `watch` beside the phases. If it raises, the run fails as if a phase had."""
        self._tasks.append(asyncio.create_task(watch))

    async def wait(self, *names: str) -> None:
        """Wait for the named phases, or for all required ones. Raise the first failure of any."""
        for name in names or self._required:
            finished = asyncio.create_task(self._finished[name].wait())
            try:
                while not self._finished[name].is_set():
                    self._raise_first_failure()
                    running = [task for task in self._tasks if not task.done()]
                    await asyncio.wait([finished, *running], return_when=asyncio.FIRST_COMPLETED)
            finally:
                finished.cancel()
        self._raise_first_failure()

    def _raise_first_failure(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    def _owner_of(self, name: str) -> "Orchestrator":
        if name in self._finished:
            return self
        if self._parent is None:
            raise KeyError(f"No graph declares the phase {name}.")
        return self._parent._owner_of(name)

    def _is_unstarted(self, name: str) -> bool:
        return not self._finished[name].is_set() and name not in self._spans

    def _check_not_begun(self, name: str) -> None:
        if name in self._spans and self._spans[name].state != "pending":
            raise RuntimeError(f"The phase {name} has already begun.")

    async def _run(self, name: str, phase: Phase, span: Span) -> object:
        result = None
        for dependency in self._dependencies[name]:  # `add_edges` may extend the list meanwhile
            owner = self._owner_of(dependency)
            await owner._finished[dependency].wait()
            if dependency in owner._spans:
                span.dependencies.append(owner._spans[dependency])
        if self._finished[name].is_set():  # it was skipped while it waited
            return None
        span.state, span.start = "running", phase.started_at or self._timeline.now()
        try:
            result = await phase.run(span.progress)
            span.state = "done"
        except BaseException as error:
            span.state = "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"
            span.progress.cancelled.set()
            if not (phase.optional and isinstance(error, OSError | LaunchError)):
                raise
            logger.warning("%s stopped, which costs only time: %s", span.name, error)
        finally:
            span.end = self._timeline.now()
        self._finished[name].set()
        return result


async def in_thread(function: Callable[..., T], *args: object) -> T:
    """Call `function` on a daemon thread.

    `asyncio.to_thread` would not do: a thread that is stuck in a read would delay the exit.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run(result: concurrent.futures.Future[T]) -> None:
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)
            del result  # The error's traceback holds this frame, which would make a cycle.

    threading.Thread(target=run, args=(future,), daemon=True).start()
    return await asyncio.wrap_future(future)


async def wait_for_first(*waits: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> None:
    """Wait until one of `waits` ends. Then cancel the coroutines, but not the futures."""
    futures = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait, future in zip(waits, futures, strict=True):
            if future is not wait:
                future.cancel()


class Notifier:
    """Wakes every task that waits for some state to change. Unlike a `Condition`, it has no lock,
    so a plain callback can notify it."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait(self) -> None:
        await self._changed.wait()

"""The front's connections to the ranks: sends commands, reads reports, and notices a death."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from launcher import host
from launcher.ipc import messages
from launcher.ipc.prefix_messages import StoreTask
from launcher.ipc.spawn import RankProcess
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Span, Timeline
from server.core.protocol import Abort, FlushCache, StepResult, Submit
from server.errors import LaunchError
from server.framing import Deframer, frame
from server.frontend.engine_client import EngineClient
from server.frontend.lifecycle import RankMemory

logger = logging.getLogger(__name__)

# A dying rank breaks its peers' collectives. Their errors wait this many seconds, so that the
# death is the failure that gets reported.
_PEER_ERROR_DELAY = 0.2


class RankKilledError(LaunchError):
    def __init__(self, message: str, killed_by: signal.Signals | None = None) -> None:
        """`killed_by` has a default so that the error can be unpickled."""
        super().__init__(message)
        self.signal = killed_by


@dataclass
class _Call:
    model_index: int
    task: messages.Task
    ranks: range  # that must answer
    progress: Progress
    result: asyncio.Future[list[messages.Done]]
    done: dict[int, messages.Done] = field(default_factory=dict)
    advanced: dict[int, messages.Advanced] = field(default_factory=dict)


class _Connection(asyncio.Protocol):
    def __init__(
        self, report: Callable[[messages.FromRank], None], lost: Callable[[], None]
    ) -> None:
        self._report, self._lost = report, lost
        self._deframer = Deframer(messages.FromRank)

    def data_received(self, data: bytes) -> None:
        for message in self._deframer.feed(data):
            self._report(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()


class RankGroup:
    """All the models share one group, each through its own `ModelRanks`."""

    _fail: Callable[[LaunchError], None]

    def __init__(
        self, processes: list[RankProcess], spawned_at: float, first_rank: int = 0
    ) -> None:
        """`first_rank` is the rank of the first process."""
        self.engines: list[EngineClient] = []  # by model index
        self._timelines: list[Timeline] = []
        # When we began to wait for the engine's next step result; None while none is due.
        self.awaiting_engine_since: float | None = None
        self.last_report = host.now()
        self.local, self.spawned_at = range(first_rank, first_rank + len(processes)), spawned_at
        self._processes = dict(zip(self.local, processes, strict=True))
        self._transports: list[asyncio.Transport] = []
        self._calls: dict[int, _Call] = {}
        self._ids = itertools.count()
        self._device_memory: dict[int, tuple[int, int]] = {}  # reserved and total bytes, by rank
        self._closed = False
        self._peer_error_delay = _PEER_ERROR_DELAY if len(self.local) > 1 else 0

    def add_model(self, engine: EngineClient, timeline: Timeline) -> None:
        self.engines.append(engine)
        self._timelines.append(timeline)

    async def connect(self, fail: Callable[[LaunchError], None]) -> None:
        """`fail` is called when a rank dies or cannot go on. Pending calls then never return."""
        self._fail = fail
        loop = asyncio.get_running_loop()
        for rank, process in self._processes.items():
            protocol = partial(_Connection, partial(self._receive, rank), partial(self._died, rank))
            transport, _ = await loop.create_connection(protocol, sock=process.channel)
            self._transports.append(transport)

    def close(self) -> None:
        self._closed = True
        for transport in self._transports:
            transport.abort()

    async def call(
        self, model_index: int, task: messages.Task, progress: Progress
    ) -> list[messages.Done]:
        """Return every rank's answer, in order. At the first failure, cancel the other ranks."""
        id = next(self._ids)
        result = asyncio.get_running_loop().create_future()
        call = self._calls[id] = _Call(model_index, task, self._recipients(task), progress, result)
        progress.note_movement()
        self._send(messages.for_model(model_index, messages.Command(id, task)))
        try:
            return await call.result
        finally:
            del self._calls[id]
            if len(call.done) < len(call.ranks):
                self._send(messages.Cancel(id))

    def post(self, model_index: int, task: messages.Task) -> None:
        """Send a task that cannot fail, ahead of any later message, and ignore the answers."""
        self._send(messages.for_model(model_index, messages.Command(next(self._ids), task)))

    def send_to_engine(self, model_index: int, message: Submit | Abort | FlushCache) -> None:
        # The engine answers aborts too, so the watchdog still fires after every client gave up.
        if self.awaiting_engine_since is None and not isinstance(message, FlushCache):
            self.awaiting_engine_since = host.now()
        self._send(messages.for_model(model_index, message))

    def memory(self) -> list[RankMemory]:
        return [
            RankMemory(rank, host.resident_bytes(process.pid), *self._device_memory.get(rank, ()))
            for rank, (process, _) in self._processes.items()
        ]

    @property
    def pids(self) -> list[int]:
        return [process.pid for process, _ in self._processes.values()]

    def spans(self) -> list[Span]:
        """Return the timeline spans of all models."""
        return [span for timeline in self._timelines for span in timeline.spans()]

    @property
    def awaiting_call_since(self) -> float | None:
        """When the most overdue call last made progress, apart from those that wait on storage."""
        excused = messages.Inspection | messages.CommitTower | StoreTask
        calls = (call for call in self._calls.values() if not isinstance(call.task, excused))
        return min((call.progress.moved_at for call in calls), default=None)

    def activity(self, model_index: int | None = None) -> str:
        """Name the running phases of one model or of all, for an error message."""
        timelines = self._timelines if model_index is None else [self._timelines[model_index]]
        running = [span for timeline in timelines for span in timeline.running()]
        names = [span.name for span in running if span.executor == "ranks"]
        return " and ".join(names or [span.name for span in running]) or "serving"

    def describe_stall(self) -> str:
        """Say which ranks are stalled, for an error message.

        The kernel's view comes first, since a healthy rank is silent too while it waits in a
        collective.
        """
        states = {"T": "is stopped", "t": "is stopped", "D": "is stuck waiting on a device"}
        for rank, (process, _) in self._processes.items():
            if state := states.get(host.process_state(process.pid)):
                return f"rank {rank} {state}"
        late = {rank for call in self._calls.values() for rank in {*call.ranks} - {*call.done}}
        if not late and self.awaiting_engine_since is None:
            return "the ranks are idle"
        return f"no word from rank {', '.join(map(str, sorted(late) or self.local))}"

    def _recipients(self, task: messages.Task) -> range:
        return self.local

    def _name(self, rank: int) -> str:
        return f"Rank {rank}"

    def _send(self, message: messages.ToRank) -> None:
        if not self._transports[0].is_closing():
            self._transports[0].write(frame(message))

    def _receive(self, rank: int, report: messages.FromRank) -> None:
        if isinstance(report, messages.DeviceMemory):  # The watchdog must not take it for progress.
            self._device_memory[rank] = report.reserved, report.capacity
            return
        self.last_report = host.now()
        if isinstance(report, StepResult):
            self._receive_step(0, report)
        elif isinstance(report, messages.ModelEnvelope):
            self._receive_step(report.model_index, report.message)
        elif isinstance(report, messages.Failed):
            failed = None if report.id is None else self._calls.get(report.id)
            activity = self.activity(failed.model_index if failed else None)
            delay = 0 if report.expected else self._peer_error_delay
            asyncio.get_running_loop().call_later(delay, self._failed, rank, report, activity)
        elif (call := self._calls.get(report.id)) is None or call.result.done():
            return
        elif isinstance(report, messages.Advanced):
            call.progress.note_movement()
            call.advanced[rank] = report
            call.progress.done = sum(report.bytes_done for report in call.advanced.values())
            call.progress.total = sum(report.bytes_total for report in call.advanced.values())
        else:
            call.done[rank] = report
            timeline = self._timelines[call.model_index]
            for span in timeline.running():
                if span.progress is call.progress:
                    span.rank_ends[rank] = timeline.now()
            if len(call.done) == len(call.ranks):
                call.result.set_result([call.done[rank] for rank in sorted(call.done)])

    def _receive_step(self, model_index: int, result: StepResult) -> None:
        self.engines[model_index].receive(result)
        is_owed = any(engine.busy for engine in self.engines)
        self.awaiting_engine_since = self.last_report if is_owed else None

    def _failed(self, rank: int, report: messages.Failed, activity: str) -> None:
        if self._closed:
            return
        level = logging.DEBUG if report.expected else logging.ERROR
        logger.log(level, "Rank %d raised:\n%s", rank, report.traceback)
        error = LaunchError(f"{self._name(rank)} failed during {activity}: {report.message}")
        if report.id is None:
            self._fail(error)
        elif (call := self._calls.get(report.id)) is not None and not call.result.done():
            call.result.set_exception(error)

    def _died(self, rank: int) -> None:
        if self._closed:
            return
        process = self._processes[rank].process
        process.kill()  # This keeps the wait short. A process that is exiting keeps its status.
        status = process.wait()
        during = f"during {self.activity()}."
        if status >= 0:
            self._fail(LaunchError(f"Rank {rank} exited with status {status} {during}"))
            return
        killed_by = signal.Signals(-status)
        hint = " If nobody sent that, the memory limit did." if killed_by is signal.SIGKILL else ""
        message = f"Rank {rank} was killed by {killed_by.name} {during}{hint}"
        self._fail(RankKilledError(message, killed_by))

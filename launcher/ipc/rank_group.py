"""The front's connections to the ranks: sends commands, reads reports, and notices a death."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from launcher import host
from launcher.ipc import messages as m
from launcher.ipc.spawn import RankProcess
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Span, Timeline
from server.core.protocol import Abort, FlushCache, StepResult, Submit
from server.errors import LaunchError
from server.framing import frame
from server.frontend.engine_client import EngineClient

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
    slot: int
    task: m.Task
    ranks: range  # those that are to answer
    progress: Progress
    result: asyncio.Future[list[m.Done]]
    done: dict[int, m.Done] = field(default_factory=dict)
    advanced: dict[int, m.Advanced] = field(default_factory=dict)


class _Connection(asyncio.Protocol):
    def __init__(self, report: Callable[[m.FromRank], None], lost: Callable[[], None]) -> None:
        self._report, self._lost = report, lost
        self._deframer = m.Deframer(m.FromRank)

    def data_received(self, data: bytes) -> None:
        for message in self._deframer.feed(data):
            self._report(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()


class RankGroup:
    """Every model shares it, each through its own `Ranks`."""

    _fail: Callable[[LaunchError], None]

    def __init__(self, processes: list[RankProcess], spawned_at: float, first: int = 0) -> None:
        """`first` is the rank of the first process."""
        self.engines: list[EngineClient] = []  # by slot
        self._timelines: list[Timeline] = []
        # When we began to wait for the engine's next step result; None while none is due.
        self.awaiting_engine_since: float | None = None
        self.last_report = host.now()
        self.local, self.spawned_at = range(first, first + len(processes)), spawned_at
        self._processes = dict(zip(self.local, processes, strict=True))
        self._transports: list[asyncio.Transport] = []
        self._calls: dict[int, _Call] = {}
        self._ids = itertools.count()
        self._closed = False

    def add_model(self, engine: EngineClient, timeline: Timeline) -> None:
        self.engines.append(engine)
        self._timelines.append(timeline)

    async def connect(self, fail: Callable[[LaunchError], None]) -> None:
        """`fail` is called when a rank dies or cannot go on. Pending calls then never return."""
        self._fail = fail
        for rank in self.local:
            await self._connect(rank)

    def close(self) -> None:
        self._closed = True
        for transport in self._transports:
            transport.abort()

    async def call(self, slot: int, task: m.Task, progress: Progress) -> list[m.Done]:
        id = next(self._ids)
        result = asyncio.get_running_loop().create_future()
        call = self._calls[id] = _Call(slot, task, self._performers(task), progress, result)
        progress.note_movement()
        self._send(m.in_slot(slot, m.Command(id, task)))
        try:
            return await call.result
        finally:
            del self._calls[id]
            if len(call.done) < len(call.ranks):
                self._send(m.Cancel(id))

    def send_to_engine(self, slot: int, message: Submit | Abort | FlushCache) -> None:
        # The engine answers aborts too, so the watchdog still fires after every client gave up.
        if self.awaiting_engine_since is None and not isinstance(message, FlushCache):
            self.awaiting_engine_since = host.now()
        self._send(m.in_slot(slot, message))

    def spans(self) -> list[Span]:
        """Of every model."""
        return [span for timeline in self._timelines for span in timeline.spans()]

    @property
    def awaiting_call_since(self) -> float | None:
        """The longest silence of a call that the server cannot do without, by when it began."""
        calls = (call for call in self._calls.values() if not isinstance(call.task, m.Inspection))
        return min((call.progress.moved_at for call in calls), default=None)

    def activity(self, slot: int | None = None) -> str:
        """The running phases, of one model or of all, for an error message."""
        timelines = self._timelines if slot is None else [self._timelines[slot]]
        running = [span for timeline in timelines for span in timeline.running()]
        names = [span.name for span in running if span.executor == "ranks"]
        return " and ".join(names or [span.name for span in running]) or "serving"

    def describe_stall(self) -> str:
        """Which ranks are stalled, for an error message.

        The kernel's view comes first, since healthy ranks also fall silent in a collective.
        """
        states = {"T": "is stopped", "t": "is stopped", "D": "is stuck waiting on a device"}
        for rank, (process, _) in self._processes.items():
            if state := states.get(host.process_state(process.pid)):
                return f"rank {rank} {state}"
        late = {rank for call in self._calls.values() for rank in {*call.ranks} - {*call.done}}
        if not late and self.awaiting_engine_since is None:
            return "the ranks are idle"
        return f"no word from rank {', '.join(map(str, sorted(late) or self.local))}"

    def _performers(self, task: m.Task) -> range:
        return self.local

    def _name(self, rank: int) -> str:
        return f"Rank {rank}"

    @property
    def _peer_error_delay(self) -> float:
        return _PEER_ERROR_DELAY if len(self.local) > 1 else 0

    async def _connect(self, rank: int) -> None:
        connection = _Connection(lambda r: self._receive(rank, r), lambda: self._died(rank))
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: connection, sock=self._processes[rank].channel
        )
        self._transports.append(transport)

    def _send(self, message: m.ToRank) -> None:
        if not self._transports[0].is_closing():
            self._transports[0].write(frame(message))

    def _receive(self, rank: int, report: m.FromRank) -> None:
        self.last_report = host.now()
        if isinstance(report, StepResult):
            self._receive_step(0, report)
        elif isinstance(report, m.InSlot):
            self._receive_step(report.slot, report.message)
        elif isinstance(report, m.Failed):
            failed = None if report.id is None else self._calls.get(report.id)
            activity = self.activity(failed.slot if failed else None)
            delay = 0 if report.expected else self._peer_error_delay
            asyncio.get_running_loop().call_later(delay, self._failed, rank, report, activity)
        elif (call := self._calls.get(report.id)) is None or call.result.done():
            return
        elif isinstance(report, m.Advanced):
            call.progress.note_movement()
            call.advanced[rank] = report
            call.progress.done = sum(a.bytes_done for a in call.advanced.values())
            call.progress.total = sum(a.bytes_total for a in call.advanced.values())
        else:
            call.done[rank] = report
            timeline = self._timelines[call.slot]
            for span in timeline.running():
                if span.progress is call.progress:
                    span.rank_ends[rank] = timeline.now()
            if len(call.done) == len(call.ranks):
                call.result.set_result([call.done[rank] for rank in sorted(call.done)])

    def _receive_step(self, slot: int, result: StepResult) -> None:
        self.engines[slot].receive(result)
        is_owed = any(engine.busy for engine in self.engines)
        self.awaiting_engine_since = self.last_report if is_owed else None

    def _failed(self, rank: int, report: m.Failed, activity: str) -> None:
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
        process.kill()  # so that the wait is short; a process already exiting keeps its status
        status = process.wait()
        during = f"during {self.activity()}."
        if status >= 0:
            self._fail(LaunchError(f"Rank {rank} exited with status {status} {during}"))
            return
        killed_by = signal.Signals(-status)
        hint = " If nobody sent that, the memory limit did." * (killed_by is signal.SIGKILL)
        message = f"Rank {rank} was killed by {killed_by.name} {during}{hint}"
        self._fail(RankKilledError(message, killed_by))

"""Records when each phase ran, for /startup, the log, the trace file and the timeouts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from launcher import host
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.frontend.lifecycle import PhaseReport, PhaseState

Executor = Literal["io", "front", "ranks"]


class Operation(Enum):
    """What is done to a model. `launcher.loading.graphs` declares the phases of each."""

    START = auto()  # the first load of the first model
    LOAD = auto()  # a load on demand
    RESUME = auto()
    READ_AHEAD = auto()  # reads the config and the tokenizer of a model that is not loaded
    PLAN = auto()  # makes the load plan of a model that is not loaded
    CHECK_UPDATE = auto()
    UPDATE = auto()
    RESTORE = auto()  # writes the old weights back after an update has failed
    LOAD_ADAPTER = auto()
    SLEEP = auto()
    UNLOAD = auto()  # after an eviction, an idle timeout or a failed load
    FINISH_LOAD = auto()  # does what a load has left for after ready
    LOAD_TOWER = auto()  # commits and verifies the vision tower, after a load or an update

    @property
    def prefix(self) -> str:
        """The text that goes before the names of this operation's phases in reports."""
        return _PREFIXES.get(self, "")


_PREFIXES = {
    Operation.LOAD: "load.",
    Operation.READ_AHEAD: "load.",
    Operation.RESUME: "wake.",
    Operation.PLAN: "update.",
    Operation.CHECK_UPDATE: "update.",
    Operation.UPDATE: "update.",
    Operation.RESTORE: "restore.",
    Operation.LOAD_ADAPTER: "adapter.",
    Operation.SLEEP: "sleep.",
    Operation.UNLOAD: "unload.",
    Operation.LOAD_TOWER: "tower.",
}


class Deadline(Enum):
    """Which time limit applies to a phase. After ready, the watchdog also covers the ranks."""

    OPERATION = auto()  # its time counts against --startup-timeout
    PROGRESS = auto()  # it may take any time, but not stall for longer than --watchdog-timeout
    NONE = auto()  # it only waits for other work, which has limits of its own


@dataclass(eq=False)
class Span:
    """One run of a phase. Times are seconds since the timeline's origin."""

    name: str
    operation: Operation
    executor: Executor
    deadline: Deadline
    dependencies: list["Span"] = field(default_factory=list)
    state: PhaseState = "pending"
    start: float | None = None
    end: float | None = None
    progress: Progress = field(default_factory=Progress)
    rank_ends: dict[int, float] = field(default_factory=dict)

    @property
    def phase(self) -> str:
        """The name without the operation's prefix."""
        return self.name.removeprefix(self.operation.prefix)

    def seconds(self, now: float) -> float:
        return self.overlap(self, now)

    def overlap(self, other: "Span", now: float) -> float:
        """Return the seconds for which both spans have been running."""
        if self.start is None or other.start is None:
            return 0
        return max(0, min(self.end or now, other.end or now) - max(self.start, other.start))

    def report(self) -> PhaseReport:
        return PhaseReport(
            name=self.name,
            state=self.state,
            executor=self.executor,
            start_s=self.start,
            end_s=self.end,
            bytes_done=self.progress.done,
            bytes_total=self.progress.total,
        )


class Timeline:
    """The latest run of each of one model's phases."""

    def __init__(self, origin: float | None = None) -> None:
        self.origin = origin or host.now()
        self.on_operation_end: Callable[[Operation, list[Span]], None] | None = None  # for traces
        self._spans: dict[str, Span] = {}

    def now(self) -> float:
        return round(host.now() - self.origin, 4)

    def add(self, span: Span) -> None:
        self._spans.pop(span.name, None)  # so that the new run is listed last
        self._spans[span.name] = span

    def remove(self, span: Span) -> None:
        del self._spans[span.name]

    def forget(self, *operations: Operation) -> None:
        """Remove the spans that have the prefix of one of these operations."""
        for span in self.spans():
            if span.operation.prefix in (operation.prefix for operation in operations):
                self.remove(span)

    def spans(self) -> list[Span]:
        return list(self._spans.values())

    def running(self) -> list[Span]:
        return [span for span in self._spans.values() if span.state == "running"]

    def report(self) -> list[PhaseReport]:
        return [span.report() for span in self._spans.values()]

    def counted_seconds(self, since: float) -> float:
        """Return the time since `since` that counts against --startup-timeout."""
        now = self.now()
        exempt = sum(
            (span.end or now) - span.start - span.progress.idle_seconds
            for span in self._spans.values()
            if span.deadline is not Deadline.OPERATION
            and span.start is not None
            and span.start >= since
        )
        return now - since - exempt

    def check_progress(self, limit: float) -> None:
        """Raise if a phase with a `PROGRESS` deadline has stalled for `limit` seconds."""
        for span in self.running():
            since = max(span.progress.moved_at, self.origin + (span.start or 0))
            if span.deadline is Deadline.PROGRESS and host.now() - since > limit:
                suspects = "the ranks" if span.executor == "ranks" else "the network"
                raise LaunchError(
                    f"No progress for {limit:g} s (--watchdog-timeout) during {span.name}. "
                    f"Check {suspects} and the storage."
                )

    def critical_path(self) -> list[Span]:
        """Return the chain of phases that the start waited for, each waiting for the one before."""
        path: list[Span] = []
        candidates = [
            span
            for span in self._spans.values()
            if span.state == "done" and span.operation is Operation.START
        ]
        while candidates:
            path.insert(0, max(candidates, key=lambda span: span.end or 0))
            candidates = [*path[0].dependencies, *self._awaited_downloads(path[0])]
        return path

    def _awaited_downloads(self, reader: Span) -> list[Span]:
        """Return the download that `reader` streams from, if it mostly waited while that ran."""
        return [
            span
            for span in self._spans.values()
            if span.progress is reader.progress.source
            and (span.progress.awaited_seconds or 0) > span.overlap(reader, self.now()) / 2
        ]

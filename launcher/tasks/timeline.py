"""When each phase ran, and how far it has got."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from launcher import host
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.frontend.lifecycle import PhaseReport, PhaseState

Executor = Literal["io", "front", "ranks"]


class Operation(Enum):
    """What a phase is part of. The value goes before the phase's name in reports."""

    START = ""
    UPDATE = "update."
    RESTORE = "restore."
    SLEEP = "sleep."
    WAKE = "wake."
    LOAD = "load."  # on demand
    ADAPTER = "adapter."


class Deadline(Enum):
    """Which time limit a phase counts against. After ready, the watchdog covers the ranks too."""

    OPERATION = auto()  # its operation's, such as --startup-timeout
    PROGRESS = auto()  # --watchdog-timeout, from its last byte; the operation's clock stops
    NONE = auto()  # it waits for other work, which has its own limits; the clock stops too


@dataclass
class Span:
    """One run of a phase."""

    name: str  # for display
    operation: Operation
    executor: Executor
    deadline: Deadline
    after: list["Span"]
    state: PhaseState = "pending"
    start: float | None = None
    end: float | None = None
    progress: Progress = field(default_factory=Progress)
    rank_ends: dict[int, float] = field(default_factory=dict)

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
    def __init__(self, origin: float | None = None) -> None:
        self.origin = origin or host.now()
        self._spans: dict[str, Span] = {}

    def now(self) -> float:
        return round(host.now() - self.origin, 4)

    def add(self, span: Span) -> None:
        """A phase that runs again takes the place of its last run."""
        self._spans.pop(span.name, None)
        self._spans[span.name] = span

    def forget(self, *operations: Operation) -> None:
        self._spans = {n: s for n, s in self._spans.items() if s.operation not in operations}

    def spans(self) -> list[Span]:
        return list(self._spans.values())

    def running(self) -> list[Span]:
        return [span for span in self._spans.values() if span.state == "running"]

    def check_progress(self, limit: float) -> None:
        """Raises if a phase that may take any time has stood still for `limit` seconds."""
        for span in self.running():
            since = max(span.progress.moved_at, self.origin + (span.start or 0))
            if span.deadline is Deadline.PROGRESS and host.now() - since > limit:
                suspects = "the ranks" if span.executor == "ranks" else "the network"
                raise LaunchError(
                    f"No progress for {limit:g} s (--watchdog-timeout) during {span.name}. "
                    f"Check {suspects} and the storage."
                )

    def critical_path(self) -> list[Span]:
        """The last phase to finish, what it waited for longest, and so on back to the start."""
        path: list[Span] = []
        candidates = [span for span in self._spans.values() if span.state == "done"]
        while candidates:
            path.insert(0, max(candidates, key=lambda span: span.end or 0))
            candidates = path[0].after
        return path

"""The engine's step with drafts: draft, schedule, launch, finish.

A draft's row is sampled just as its token would be without one, with the same random number, and
the draft stands for as long as it has those tokens. So no output depends on what was drafted.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from server.core.protocol import DraftStats, EngineStats, Output
from server.engine.batch import RowResult, SchedulerOutput
from server.engine.core import EngineCore, Launch, Launched, Masks
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.speculation.estimates import StepCost

_RECENT_STEPS = 64  # for the gauges
_GAIN_OF_RUNNING_AHEAD = 1.05  # a guess at what a step with drafts gives up


class Load(NamedTuple):
    sequences: list[Sequence]  # those that decode
    cost: StepCost
    rows: int  # that drafts may add
    least_gain: float  # what they must multiply the tokens a second by


class Drafter(Protocol):
    def plan(self, load: Load) -> list[int]:
        """How many tokens are worth drafting for each sequence. One token may be in flight."""

    def draft(self, load: Load, lengths: list[int]) -> list[list[int]]:
        """Follows `plan`, with no token in flight. A draft may be shorter than was asked."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None: ...

    def flush(self) -> None:
        """The cached pages are gone."""


class SpeculativeCore(EngineCore):
    def __init__(
        self,
        scheduler: Scheduler,
        launch: Launch,
        drafter: Drafter,
        *,
        run_ahead: bool,
        max_rows: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """A step with drafts has at most `max_rows`, so that it fits a graph."""
        super().__init__(scheduler, self._launch_timed, run_ahead=run_ahead)
        self._launch_untimed, self._drafter = launch, drafter
        self._max_rows, self._clock = max_rows, clock
        self._costs: dict[int, StepCost] = {}  # by load, in powers of two
        self._finished_at = 0.0
        self._drafted = self._accepted = 0
        self._recent = 0.0, 0.0, 0.0  # sequences, drafted and accepted tokens

    def stats(self) -> EngineStats:
        sequences, drafted, accepted = self._recent
        recent = drafted / (sequences or 1), accepted / (drafted or 1)
        return replace(super().stats(), drafts=DraftStats(self._drafted, self._accepted, *recent))

    def flush(self) -> None:
        super().flush()
        self._drafter.flush()

    def step(self) -> list[Output] | None:
        """A draft needs the last token, so it runs ahead only while none is worth making."""
        sequences = [each for each in self.scheduler.running if each.is_replying]
        if sequences and self._costs and (rows := self._max_rows - len(sequences)) > 0:
            size = len(sequences).bit_length()
            cost = self._costs[min(self._costs, key=lambda known: abs(known - size))]
            load = Load(sequences, cost, rows, _GAIN_OF_RUNNING_AHEAD if self._run_ahead else 1)
            if any(lengths := self._drafter.plan(load)):
                return self._step_with_drafts(load, lengths)
        self._count(len(sequences), 0, 0)
        return super().step()

    def _step_with_drafts(self, load: Load, lengths: list[int]) -> list[Output]:
        outputs, scheduler = self.finish() or [], self.scheduler
        lengths = [
            scheduler.make_room(each, length) if length and scheduler.is_running(each) else 0
            for each, length in zip(load.sequences, lengths, strict=True)
        ]
        drafts = zip(load.sequences, self._drafter.draft(load, lengths), strict=True)
        checked = [(sequence, draft, len(sequence.tokens)) for sequence, draft in drafts if draft]
        for sequence, draft, _ in checked:
            sequence.draft, scheduler.has_drafts = draft, True
        outputs += [*(super().step() or ()), *(self.finish() or ())]
        drafted = accepted = 0
        for sequence, draft, known in checked:  # the scheduler has cut each to what it checked
            sequence.draft = []
            if made := len(sequence.tokens) - known:
                self._drafter.learn(sequence, len(draft), made - 1)
                drafted, accepted = drafted + len(draft), accepted + made - 1
        self._count(len(load.sequences), drafted, accepted)
        return outputs

    def _count(self, sequences: int, drafted: int, accepted: int) -> None:
        self._drafted, self._accepted = self._drafted + drafted, self._accepted + accepted
        if sequences:
            keep, (a, b, c) = 1 - 1 / _RECENT_STEPS, self._recent
            self._recent = a * keep + sequences, b * keep + drafted, c * keep + accepted

    def _launch_timed(self, batch: SchedulerOutput, masks: Masks | None = None) -> Launched:
        rows, started = batch.rows, self._clock()
        launched = self._launch_untimed(batch, masks)

        def wait() -> list[RowResult]:
            results, now = launched(), self._clock()
            seconds, self._finished_at = now - max(started, self._finished_at), now
            if len(rows[-1].tokens) == 1:
                load = sum(not row.is_draft for row in rows).bit_length()
                if load in self._costs:
                    self._costs[load].add(len(rows), seconds)
                else:
                    self._costs[load] = StepCost(len(rows), seconds)
            return results

        return wait

"""The engine's step with speculation: draft, and then verify the drafts in an ordinary step.

A draft's row is sampled exactly as its position would be without a draft, with the same uniform,
and the draft is accepted for as long as it matches the samples. So no output depends on a draft.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from server.core.protocol import DraftStats, EngineStats, Output
from server.engine.batch import Row, RowResult, SchedulerOutput
from server.engine.core import EngineCore, Executor
from server.engine.runner import ForwardOutputs
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.speculation.estimates import StepCost

_RECENT_STEPS = 64  # the gauges average over about this many
_RUN_AHEAD_GAIN = 1.05  # the estimated speedup from running ahead, which drafts prevent


class DecodeLoad(NamedTuple):
    sequences: list[Sequence]  # the decoding sequences
    cost: StepCost
    spare_rows: int  # the most that drafts may add
    min_gain: float  # the speedup that drafts must exceed


class Drafter(Protocol):
    def plan(self, load: DecodeLoad) -> list[int]:
        """Choose how many tokens to draft for each sequence. One token may be in flight."""

    def draft(self, load: DecodeLoad, lengths: list[int]) -> list[list[int]]:
        """Make drafts of at most these lengths. No token is in flight."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None: ...

    def flush(self) -> None:
        """Forget the cached pages, since the prefix cache was flushed."""


class SpeculativeCore(EngineCore):
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        drafter: Drafter,
        *,
        run_ahead: bool,
        max_rows: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """A step with drafts has at most `max_rows`, so that it fits a graph."""
        super().__init__(scheduler, executor, run_ahead=run_ahead)
        self._drafter = drafter
        self._max_rows, self._clock = max_rows, clock
        self._costs: dict[int, StepCost] = {}  # by the bit length of the batch size
        self._launches: deque[tuple[list[Row], float]] = deque()  # the steps in flight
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
        """Run ahead only while no draft is worth making, since a draft needs the last token."""
        sequences = [sequence for sequence in self.scheduler.running if sequence.is_decoding]
        if sequences and self._costs and (rows := self._max_rows - len(sequences)) > 0:
            size = len(sequences).bit_length()
            cost = self._costs[min(self._costs, key=lambda known: abs(known - size))]
            load = DecodeLoad(sequences, cost, rows, _RUN_AHEAD_GAIN if self._run_ahead else 1)
            if any(lengths := self._drafter.plan(load)):
                return self._step_with_drafts(load, lengths)
        self._count(len(sequences), 0, 0)
        return super().step()

    def _step_with_drafts(self, load: DecodeLoad, lengths: list[int]) -> list[Output]:
        outputs, scheduler = self.finish() or [], self.scheduler
        lengths = [
            scheduler.reserve_draft_pages(sequence, length) if length else 0
            for sequence, length in zip(load.sequences, lengths, strict=True)
        ]
        drafts = zip(load.sequences, self._drafter.draft(load, lengths), strict=True)
        verified = [(sequence, draft, len(sequence.tokens)) for sequence, draft in drafts if draft]
        for sequence, draft, _ in verified:
            sequence.draft, scheduler.has_drafts = draft, True
        outputs += [*(super().step() or ()), *(self.finish() or ())]
        drafted = accepted = 0
        for sequence, draft, known in verified:  # the scheduler has cut each to what it verified
            sequence.draft = []
            if generated := len(sequence.tokens) - known:
                self._drafter.learn(sequence, len(draft), generated - 1)
                drafted, accepted = drafted + len(draft), accepted + generated - 1
        self._count(len(load.sequences), drafted, accepted)
        return outputs

    def _count(self, sequences: int, drafted: int, accepted: int) -> None:
        self._drafted, self._accepted = self._drafted + drafted, self._accepted + accepted
        if sequences:
            decay, (old_sequences, old_drafted, old_accepted) = 1 - 1 / _RECENT_STEPS, self._recent
            self._recent = (
                old_sequences * decay + sequences,
                old_drafted * decay + drafted,
                old_accepted * decay + accepted,
            )

    def _launch(self, batch: SchedulerOutput) -> ForwardOutputs:
        self._launches.append((batch.rows, self._clock()))
        return super()._launch(batch)

    def _wait(self) -> list[RowResult]:
        """Time each decode step, to learn what a draft's rows cost."""
        results, now = super()._wait(), self._clock()
        rows, started = self._launches.popleft()
        seconds, self._finished_at = now - max(started, self._finished_at), now
        if len(rows[-1].tokens) == 1:
            size = sum(not row.is_draft for row in rows).bit_length()
            if size in self._costs:
                self._costs[size].add(len(rows), seconds)
            else:
                self._costs[size] = StepCost(len(rows), seconds)
        return results

"""Drafts by a smaller model, or by the checkpoint's MTP layer.

The draft model runs only when a draft is wanted, and first catches up on the tokens that it has
missed. So it adds nothing to a prefill, or to a step under a load at which drafts do not pay.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from server.core.config import PAGE_SIZE
from server.engine.batch import (
    EMPTY_STATE,
    IN_FLIGHT,
    PREVIOUS_ROW,
    RESERVED_STATES,
    Row,
    SchedulerOutput,
    StateSlots,
)
from server.engine.core import Launch
from server.engine.sequence import Sequence
from server.engine.speculation.core import Load
from server.engine.speculation.estimates import Rate
from server.engine.speculation.pacing import Candidate, Pacer

STATES_PER_SEAT = 2  # one after the known tokens, and one for the draft's
_PRIOR = 0.7
_SHORTEST_HORIZON = 64
_PICK = 1.0  # as a row's `uniform`; any number asks for a token


class DraftModel(NamedTuple):
    """What the scheduler's side must know of it."""

    is_mtp: bool  # at each position it takes the token after
    share: float  # the bytes that a step reads, over the served model's
    vocab_size: int  # the served model's
    seats: int = 0  # with recurrent layers: the sequences that it has states for


@dataclass
class _Progress:
    start: int  # which of the sequence's; a preemption takes its pages
    rate: Rate
    done: int  # positions that the draft model has run with known tokens
    seat: int | None = None


class ModelDrafter:
    def __init__(
        self,
        model: DraftModel,
        launch: Launch,
        *,
        max_tokens: int,
        chunked_prefill_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._model, self._launch, self._clock = model, launch, clock
        self._max_tokens, self._chunk_size = max_tokens, chunked_prefill_size
        self._pacer, self._rate = Pacer(model.share), Rate(_PRIOR, memory=128)
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._filled: dict[int, bytes] = {}  # the key of each page that is whole in its pool

    def plan(self, load: Load) -> list[int]:
        progress = [self._progress_of(sequence) for sequence in load.sequences]
        if self._model.seats:
            free = set(range(self._model.seats)) - {each.seat for each in progress}
            for each in progress:
                if each.seat is None and free:
                    each.seat = free.pop()
        return self._pacer.plan(load, list(map(self._candidate, load.sequences, progress)))

    def draft(self, load: Load, lengths: list[int]) -> list[list[int]]:
        started, wanted = self._clock(), dict(zip(load.sequences, lengths, strict=True))
        singles, chunks, picking = self._catch_up([each for each in wanted if wanted[each]])
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in wanted}
        if singles or chunks:
            # No pass waits for the one before: its tokens stay on the device.
            passes = [(picking, self._launch(SchedulerOutput(singles + chunks, for_draft=True)))]
            while picking := [each for each in picking if wanted[each] > len(passes)]:
                rows = [self._guessed_row(sequence, len(passes)) for sequence in picking]
                passes.append((picking, self._launch(SchedulerOutput(rows, for_draft=True))))
            for sequences, launched in passes:
                for sequence, result in zip(sequences, launched(), strict=True):
                    drafts[sequence].append(-1 if result.token is None else result.token)
            sizes = [len(singles), *(len(sequences) for sequences, _ in passes[1:])]
            if passes[0][0]:  # otherwise nothing has waited for the device
                prefilled = sum(len(row.tokens) for row in chunks)
                self._pacer.add(load, self._clock() - started, sizes, prefilled)
        # The draft model's table may be padded further, and its logits may not be finite.
        is_token = range(self._model.vocab_size).__contains__
        return [list(takewhile(is_token, draft)) for draft in drafts.values()]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        for tried in range(min(drafted, accepted + 1)):
            self._progress[sequence].rate.add(tried < accepted)

    def flush(self) -> None:
        self._filled.clear()

    def _progress_of(self, sequence: Sequence) -> _Progress:
        known = self._progress.get(sequence)
        if known is None or known.start != sequence.starts:
            pages, most = 0, 0 if self._model.seats else (self._end(sequence) - 1) // PAGE_SIZE
            while pages < most and self._filled.get(sequence.pages[pages]) == sequence.key(
                pages + 1
            ):
                pages += 1
            rate = known.rate if known else Rate(self._rate, memory=32)
            known = self._progress[sequence] = _Progress(sequence.starts, rate, pages * PAGE_SIZE)
        return known

    def _end(self, sequence: Sequence) -> int:
        """The positions that it can run."""
        return len(sequence.tokens) - self._model.is_mtp

    def _candidate(self, sequence: Sequence, progress: _Progress) -> Candidate:
        has_room = not self._model.seats or progress.seat is not None
        most = min(self._max_tokens, sequence.tokens_left - 1) * has_room
        behind = max(0, self._end(sequence) - progress.done - self._max_tokens - 1)
        # A reply is likely to go on for as long as it has.
        made = len(sequence.tokens) - len(sequence.request.prompt)
        horizon = min(sequence.tokens_left, max(made, _SHORTEST_HORIZON))
        return Candidate(progress.rate.value, most, behind, horizon)

    def _catch_up(self, sequences: list[Sequence]) -> tuple[list[Row], list[Row], list[Sequence]]:
        """Rows of one token, which fit a graph; longer ones; and those that pick, in that order."""
        singles, chunks, budget = list[Row](), list[Row](), self._chunk_size
        picking: list[tuple[bool, Sequence]] = []
        for sequence in sequences:
            progress, end = self._progress[sequence], self._end(sequence)
            first = progress.done
            if is_chunk := end - first > self._max_tokens + 1:
                if budget < 2:
                    continue
                budget -= min(budget, (end := min(end, first + budget)) - first)
            spans = [(first, end)] if is_chunk else [(at, at + 1) for at in range(first, end)]
            (chunks if is_chunk else singles).extend(self._known_row(sequence, *s) for s in spans)
            self._note_filled(sequence, first, end)
            if end == self._end(sequence) > first:
                picking.append((is_chunk, sequence))
            progress.done = end
        return singles, chunks, [each for _, each in sorted(picking, key=lambda pair: pair[0])]

    def _known_row(self, sequence: Sequence, first: int, end: int) -> Row:
        shift, progress, state = self._model.is_mtp, self._progress[sequence], None
        is_last = end == self._end(sequence)
        if progress.seat is not None:
            own = RESERVED_STATES + STATES_PER_SEAT * progress.seat
            read = PREVIOUS_ROW if first > progress.done else own if first else EMPTY_STATE
            state = StateSlots(read, ((end - first - 1, own),) * (is_last or end > first + 1))
        tokens, pages = sequence.tokens[first + shift : end + shift], sequence.take_new_pages()
        return Row(tokens, first, pages, sequence.index, _PICK if is_last else None, state=state)

    def _guessed_row(self, sequence: Sequence, guesses: int) -> Row:
        progress, state = self._progress[sequence], None
        if progress.seat is not None:
            own = RESERVED_STATES + STATES_PER_SEAT * progress.seat
            state = StateSlots(own + (guesses > 1), ((0, own + 1),))
        return Row([IN_FLIGHT], progress.done + guesses - 1, [], sequence.index, _PICK, state=state)

    def _note_filled(self, sequence: Sequence, first: int, end: int) -> None:
        for number, page in enumerate(sequence.pages[first // PAGE_SIZE :], first // PAGE_SIZE + 1):
            if number * PAGE_SIZE <= end:
                self._filled[page] = sequence.key(number)
            else:
                self._filled.pop(page, None)

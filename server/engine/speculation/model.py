"""Drafts with a smaller model, or with the checkpoint's MTP layer.

The draft model runs only when a draft is wanted, and first catches up on the tokens that it has
missed. So it adds nothing to a prefill, or to a step under a load at which drafts do not pay off.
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
from server.engine.core import Executor
from server.engine.sequence import Sequence
from server.engine.speculation.core import DecodeLoad
from server.engine.speculation.estimates import HitRate
from server.engine.speculation.pacing import Candidate, DraftPacer

STATES_PER_SEQUENCE = 2  # the state after the known tokens, and that after the draft so far
_PRIOR_HIT_RATE = 0.7
_MIN_HORIZON = 64


class DraftModel(NamedTuple):
    """What the drafter needs to know about the draft model."""

    is_mtp: bool  # an MTP layer's input at each position is the next token
    relative_cost: float  # the bytes that a step reads, as a share of the target model's
    vocab_size: int  # the target model's
    state_pairs: int = 0  # with recurrent layers: how many sequences it has state slots for


@dataclass
class _DraftProgress:
    num_starts: int  # if the sequence's count differs, it was preempted and lost its pages
    rate: HitRate
    num_computed: int  # positions that the draft model has run with known tokens
    state_pair: int | None = None


class ModelDrafter:
    def __init__(
        self,
        model: DraftModel,
        executor: Executor,
        *,
        max_tokens: int,
        chunked_prefill_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._model, self._launch, self._clock = model, executor.launch_draft, clock
        self._max_tokens, self._chunked_prefill_size = max_tokens, chunked_prefill_size
        self._pacer = DraftPacer(model.relative_cost)
        self._rate = HitRate(_PRIOR_HIT_RATE, memory=128)
        self._progress: WeakKeyDictionary[Sequence, _DraftProgress] = WeakKeyDictionary()
        self._complete_pages: dict[int, bytes] = {}  # each full draft page's prefix hash

    def plan(self, load: DecodeLoad) -> list[int]:
        progress = [self._progress_of(sequence) for sequence in load.sequences]
        if self._model.state_pairs:
            free = set(range(self._model.state_pairs)) - {entry.state_pair for entry in progress}
            for entry in progress:
                if entry.state_pair is None and free:
                    entry.state_pair = free.pop()
        return self._pacer.plan(load, list(map(self._candidate, load.sequences, progress)))

    def draft(self, load: DecodeLoad, lengths: list[int]) -> list[list[int]]:
        started, wanted = self._clock(), dict(zip(load.sequences, lengths, strict=True))
        singles, chunks, sampling = self._catch_up(list(filter(wanted.get, wanted)))
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in wanted}
        if singles or chunks:
            # No pass waits for the previous one, whose tokens stay on the device.
            passes = [(sampling, self._launch(SchedulerOutput(singles + chunks, for_draft=True)))]
            while sampling := [sequence for sequence in sampling if wanted[sequence] > len(passes)]:
                rows = [self._guessed_row(sequence, len(passes)) for sequence in sampling]
                passes.append((sampling, self._launch(SchedulerOutput(rows, for_draft=True))))
            for sequences, outputs in passes:
                for sequence, result in zip(sequences, outputs.wait(), strict=True):
                    drafts[sequence].append(-1 if result.token is None else result.token)
            sizes = [len(singles), *(len(sequences) for sequences, _ in passes[1:])]
            if passes[0][0]:  # otherwise nothing has waited for the device
                prefilled = sum(len(row.tokens) for row in chunks)
                self._pacer.add(load, self._clock() - started, sizes, prefilled)
        # The draft model's vocabulary may have more padding, and its logits may not be finite.
        is_token = range(self._model.vocab_size).__contains__
        return [list(takewhile(is_token, draft)) for draft in drafts.values()]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        for tried in range(min(drafted, accepted + 1)):
            self._progress[sequence].rate.add(tried < accepted)

    def flush(self) -> None:
        self._complete_pages.clear()

    def _progress_of(self, sequence: Sequence) -> _DraftProgress:
        known = self._progress.get(sequence)
        if known is None or known.num_starts != sequence.num_starts:
            rate = known.rate if known else HitRate(self._rate, memory=32)
            cached = self._cached_pages(sequence) * PAGE_SIZE
            known = self._progress[sequence] = _DraftProgress(sequence.num_starts, rate, cached)
        return known

    def _cached_pages(self, sequence: Sequence) -> int:
        """Count the leading pages that the draft model has run. A recurrent one reuses none."""
        limit = 0 if self._model.state_pairs else (self._runnable_length(sequence) - 1) // PAGE_SIZE
        for number, page in enumerate(sequence.pages[:limit]):
            if self._complete_pages.get(page) != sequence.prefix_hash(number + 1):
                return number
        return limit

    def _runnable_length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._model.is_mtp

    def _candidate(self, sequence: Sequence, progress: _DraftProgress) -> Candidate:
        has_states = not self._model.state_pairs or progress.state_pair is not None
        max_tokens = min(self._max_tokens, sequence.tokens_left - 1) if has_states else 0
        missed = self._runnable_length(sequence) - progress.num_computed
        # Assume that a reply will go on for as long as it already has.
        generated = len(sequence.tokens) - len(sequence.request.prompt)
        horizon = min(sequence.tokens_left, max(generated, _MIN_HORIZON))
        behind = max(0, missed - self._max_tokens - 1)
        return Candidate(progress.rate.value, max_tokens, behind, horizon)

    def _catch_up(self, sequences: list[Sequence]) -> tuple[list[Row], list[Row], list[Sequence]]:
        """Return rows of one token (which fit a graph), chunks, and the sequences that sample."""
        singles, chunks, budget = list[Row](), list[Row](), self._chunked_prefill_size
        sampling_singles, sampling_chunks = list[Sequence](), list[Sequence]()
        for sequence in sequences:
            progress, end = self._progress[sequence], self._runnable_length(sequence)
            first = progress.num_computed
            if is_chunk := end - first > self._max_tokens + 1:
                if budget < 2:
                    continue
                end = min(end, first + budget)
                budget -= end - first
                chunks.append(self._known_row(sequence, first, end))
            else:
                singles += [self._known_row(sequence, at, at + 1) for at in range(first, end)]
            self._record_complete_pages(sequence, first, end)
            if end == self._runnable_length(sequence) > first:
                (sampling_chunks if is_chunk else sampling_singles).append(sequence)
            progress.num_computed = end
        return singles, chunks, sampling_singles + sampling_chunks

    def _known_row(self, sequence: Sequence, first: int, end: int) -> Row:
        shift, progress, state = self._model.is_mtp, self._progress[sequence], None
        is_last = end == self._runnable_length(sequence)
        if progress.state_pair is not None:
            state_slot = RESERVED_STATES + STATES_PER_SEQUENCE * progress.state_pair
            read = state_slot if first else EMPTY_STATE
            read = PREVIOUS_ROW if first > progress.num_computed else read
            stores_state = is_last or end > first + 1
            state = StateSlots(read, ((end - first - 1, state_slot),) if stores_state else ())
        tokens, pages = sequence.tokens[first + shift : end + shift], sequence.take_new_pages()
        return Row(tokens, first, pages, sequence.request_index, is_last, state=state)

    def _guessed_row(self, sequence: Sequence, guesses: int) -> Row:
        progress, state = self._progress[sequence], None
        if progress.state_pair is not None:
            state_slot = RESERVED_STATES + STATES_PER_SEQUENCE * progress.state_pair
            state = StateSlots(state_slot + (guesses > 1), ((0, state_slot + 1),))
        position = progress.num_computed + guesses - 1
        return Row([IN_FLIGHT], position, [], sequence.request_index, samples=True, state=state)

    def _record_complete_pages(self, sequence: Sequence, first: int, end: int) -> None:
        for number, page in enumerate(sequence.pages[first // PAGE_SIZE :], first // PAGE_SIZE + 1):
            if number * PAGE_SIZE <= end:
                self._complete_pages[page] = sequence.prefix_hash(number)
            else:
                self._complete_pages.pop(page, None)

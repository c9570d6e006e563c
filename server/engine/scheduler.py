"""Decides what each step runs. It holds no tensors.

The highest priority goes first, and among equals the first to come. When pages run out, the last
of the running sequences in that order gives up its own and waits again, so the first always
advances.

A step may be scheduled while the one before is in flight. A sequence that stops in that one has
then run one row too many, whose result is dropped. Its pages and its index can be reused at once,
because the device runs steps in order.

A sequence's draft adds a row for each of its tokens, as far as pages and slots are to spare. Its
step must finish before the next is scheduled.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Iterable
from random import Random
from typing import TYPE_CHECKING

from server.core.config import PAGE_SIZE
from server.core.protocol import EngineStats, Output, Submit
from server.engine.batch import EDITED_REQUESTS, Row, RowResult, SchedulerOutput, edits_logits
from server.engine.pages import PagePool
from server.engine.sequence import Sequence
from server.engine.waiting import WaitingQueue

if TYPE_CHECKING:
    from server.engine.states import StatePool

_Work = list[tuple[Sequence, Row]]


class Scheduler:
    def __init__(
        self,
        pages: int,
        *,
        max_running_requests: int,
        chunked_prefill_size: int,
        disable_chunked_prefill: bool = False,
        low_priority_first: bool = False,
        adapter_slots: int = 0,
        prefix_cache: bool,
        seed: int | None,
        state_slots: int = 0,
    ) -> None:
        self.pool = PagePool(pages)
        self._states: StatePool | None = None
        if state_slots:  # the model has recurrent layers
            from server.engine import states

            self._states = states.StatePool(state_slots, snapshots=prefix_cache)
        self._chunk_size, self._whole_prompts = chunked_prefill_size, disable_chunked_prefill
        self._prefix_cache = prefix_cache
        self._adapter_slots = adapter_slots
        self._seeds = Random(seed)
        self._priority_sign = 1 if low_priority_first else -1
        self._arrivals = itertools.count()
        self._waiting = WaitingQueue()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._free_indices = list(range(max_running_requests))  # in order
        self._in_flight: deque[_Work] = deque()  # oldest step first
        self._ended_matches: list[int] = []
        self._prefix_hit_tokens = self._preemptions = 0
        self.has_drafts = False  # set by whoever gives a sequence one

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._in_flight)

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._running),
            queued=len(self._waiting),
            kv_tokens_used=(self.pool.size - self.pool.available) * PAGE_SIZE,
            kv_tokens_total=self.pool.size * PAGE_SIZE,
            prefix_hit_tokens=self._prefix_hit_tokens,
            preemptions=self._preemptions,
        )

    def flush(self) -> None:
        """Forgets every cached prefix."""
        self.pool.flush()
        if self._states:
            self._states.flush()

    def submit(self, request: Submit) -> None:
        seed = request.sampling.seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        order = self._priority_sign * request.priority, next(self._arrivals)
        self._waiting.add(Sequence(request, seed, order))

    def remove(self, sequence_id: int) -> None:
        if sequence := self._running.pop(sequence_id, None):
            page, count = divmod(sequence.computed, PAGE_SIZE)
            if count:
                self._publish(sequence, page, count)
            self._release(sequence)
        if (sequence := sequence or self._waiting.pop(sequence_id)) and sequence.request.grammar:
            self._ended_matches.append(sequence_id)

    def is_running(self, sequence: Sequence) -> bool:
        return self._running.get(sequence.request.id) is sequence

    @property
    def running(self) -> Iterable[Sequence]:
        return self._running.values()

    def constrained(self) -> list[Sequence]:
        """Those that draw a token under a grammar in the step that was scheduled last."""
        drawing = (each for each, row in self._in_flight[-1] if row.uniform and not row.is_draft)
        return [each for each in drawing if each.request.grammar]

    def make_room(self, sequence: Sequence, count: int) -> int:
        """Finds pages for so many drafted tokens, and returns how many fit."""
        known, count = len(sequence.tokens), min(count, sequence.tokens_left - 1)
        short = -(-(known + count) // PAGE_SIZE) - len(sequence.pages)
        if 0 < short <= self.pool.available - len(self._running):  # each may need one soon
            sequence.pages += self.pool.acquire([], short) or ()
        return max(0, min(count, len(sequence.pages) * PAGE_SIZE - known))

    def take_ended_matches(self) -> list[int]:
        """The sequences with a grammar that have ended since the last call."""
        ended, self._ended_matches = self._ended_matches, []
        return ended

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until the step in flight has finished."""
        if not self._grow_running():
            return None
        batch, decodes, chunks = SchedulerOutput([]), _Work(), _Work()
        budget = self._chunk_size  # for prompts: a decode always runs

        def add(sequence: Sequence) -> None:
            nonlocal budget
            count = sequence.length - sequence.scheduled
            if count > 1:
                count = count if self._whole_prompts else min(count, budget)
                budget -= count
            if count:
                (decodes if count == 1 else chunks).append((sequence, sequence.next_row(count)))

        for sequence in self._running.values():
            if sequence.length - sequence.scheduled == 1:
                decodes.append((sequence, sequence.next_row(1)))
            else:
                add(sequence)
        while self._waiting and budget > 0:
            if not ((first := self._next_waiting()) and self._admit(first, batch)):
                break
            add(first)
        if not (work := decodes + chunks):
            return None
        if states := self._states:
            work = [(sequence, states.assign(sequence, row)) for sequence, row in work]
        if self.has_drafts:
            work, self.has_drafts = self._with_drafts(work), False
        self._in_flight.append(work)
        batch.rows.extend([row for _, row in work])
        return batch

    def finish(self, results: list[RowResult]) -> list[Output]:
        """Records the results of the oldest step in flight."""
        outputs, work, states = [], self._in_flight.popleft(), self._states
        for (sequence, row), result in zip(work, results, strict=True):
            if self._running.get(sequence.request.id) is not sequence:
                continue  # it stopped, or was aborted, after this step was scheduled
            if row.is_draft:
                if not sequence.accept(row):
                    continue
                if states:
                    states.accept(sequence, row)
            output = sequence.advance(row, result)
            if (first := row.position // PAGE_SIZE) < (end := sequence.computed // PAGE_SIZE):
                for page in range(first, end):
                    self._publish(sequence, page, PAGE_SIZE)
            if states:
                states.publish(sequence, row)
            if output is not None:
                outputs.append(output)
                if output.finish is not None:
                    self.remove(output.id)
        if states:
            for _, row in work:
                states.finish(row)
        return outputs

    def _with_drafts(self, work: _Work) -> _Work:
        """Afterwards a sequence's `draft` has just the tokens that this step checks."""
        longer = _Work()
        for sequence, row in work:
            longer.append((sequence, row))
            if sequence.draft:
                rows = sequence.draft_rows()
                rows = self._states.assign_draft(rows) if self._states else rows
                del sequence.draft[len(rows) :]
                longer += [(sequence, each) for each in rows]
        return longer

    def _grow_running(self) -> bool:
        """Finds a page for each next token. False if that has to wait for the step in flight."""
        for sequence in [s for s in self._running.values() if s.length > len(s.pages) * PAGE_SIZE]:
            while sequence.request.id in self._running:
                if (pages := self.pool.acquire([], sequence.pages_needed)) is not None:
                    sequence.pages += pages
                    break
                if self._in_flight:  # it may free pages, and a victim must know all its tokens
                    return False
                self._preempt_last()
        return True

    def _preempt_last(self) -> None:
        sequence = max(self._running.values(), key=lambda each: each.order)
        del self._running[sequence.request.id]
        self._release(sequence)
        self._waiting.add(sequence)
        self._preemptions += 1

    def _next_waiting(self) -> Sequence | None:
        """While the first waits for an adapter slot, none that would keep one busy may pass it."""
        first = self._waiting.first()
        if adapter := first.request.adapter:
            others = {each.request.adapter for each in self._running.values()} - {0, adapter}
            if len(others) >= self._adapter_slots:
                return self._waiting.first_without_adapter()
        return first

    def _admit(self, sequence: Sequence, batch: SchedulerOutput) -> bool:
        """Shares the full pages that are cached, and copies the one that goes on from there."""
        free, edits = self._free_indices, edits_logits(sequence.request.sampling)
        if not free or (edits and free[0] >= EDITED_REQUESTS):
            return False
        reusable, shared = sequence.reusable_tokens, list[int]()
        while len(shared) < reusable // PAGE_SIZE:
            if (page := self.pool.lookup(sequence.key(len(shared) + 1))) is None:
                if self._is_in_flight(sequence, len(shared) + 1):
                    return False  # waiting for one step costs less than computing it again
                break
            shared.append(page)
        if (states := self._states) is None:
            full = len(shared)
            more, source = self.pool.best_follower(sequence.key(full), sequence.page_tokens(full))
        elif (usable := states.usable_pages(sequence, len(shared))) is None:
            return False
        else:
            full, more, source = usable, 0, 0
        if (pages := self.pool.acquire(shared[:full], sequence.pages_needed - full)) is None:
            return False
        if states and not states.start(sequence, full, len(shared)):
            self.pool.release(pages)
            return False
        cached = min(full * PAGE_SIZE + more, reusable)
        if cached > full * PAGE_SIZE:
            batch.page_copies.append((source, pages[full]))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self._prefix_hit_tokens += cached
        batch.new_requests.append(sequence.start(free.pop(0 if edits else -1), pages, cached))
        self._waiting.pop(sequence.request.id)
        self._running[sequence.request.id] = sequence
        return True

    def _is_in_flight(self, sequence: Sequence, pages: int) -> bool:
        """Whether a step in flight completes the first `pages` pages of this sequence's tokens."""
        end = pages * PAGE_SIZE
        return self._prefix_cache and any(
            row.position < end <= min(row.position + len(row.tokens), len(other.tokens))
            and other.key(pages) == sequence.key(pages)
            for work in self._in_flight
            for other, row in work
        )

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.draft = [], []
        if self._states:
            self._states.release(sequence)
        insort(self._free_indices, sequence.index)

    def _publish(self, sequence: Sequence, page: int, count: int) -> None:
        if self._prefix_cache:
            tokens = sequence.page_tokens(page)[:count]
            self.pool.publish(sequence.pages[page], sequence.key(page), tokens)

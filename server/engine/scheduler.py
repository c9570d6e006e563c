"""Decides what each step runs, and records the results. `EngineCore` calls it on rank 0.

Sequences are ordered by priority and then by arrival. When pages run out, the last running
sequence in that order is preempted, so the first always makes progress.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from random import Random
from typing import TYPE_CHECKING

from server.core.config import PAGE_SIZE
from server.core.protocol import EngineStats, Output, Submit
from server.core.sampler import MAX_PROCESSED_REQUESTS, needs_logits_processor
from server.engine.batch import ImageSpan, Row, RowResult, SchedulerOutput
from server.engine.pages import PagePool, root_hash
from server.engine.sequence import Sequence, WaitingQueue
from server.engine.states import StatePool

if TYPE_CHECKING:
    from server.engine.images import ImageScheduler

_ScheduledRows = list[tuple[Sequence, Row]]


class Scheduler:
    """Holds no tensors, and keeps these invariants:

    - A running sequence has a *request index*, its row in the tables that the ranks keep.
    - Each batch from `schedule` that has rows gets one call of `finish`, oldest first.
    - A batch may be scheduled while the previous one is in flight. A sequence that stops in the
      earlier one runs one extra row, whose result is dropped. Its pages and request index can be
      reused at once, because the device runs steps in order.
    - A batch with drafts must finish before the next is scheduled.
    """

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
        images: "ImageScheduler | None" = None,
    ) -> None:
        self.images = images
        self.pool = PagePool(pages)
        # Only a model with recurrent layers has state slots.
        self.states = StatePool(state_slots, saves_states=prefix_cache) if state_slots else None
        self._chunked_prefill_size = chunked_prefill_size
        self._disable_chunked_prefill = disable_chunked_prefill
        self._prefix_cache = prefix_cache
        self._adapter_slots = adapter_slots
        self._seeds = Random(seed)
        self._priority_sign = 1 if low_priority_first else -1
        self._arrivals = itertools.count()
        self._waiting = WaitingQueue()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._free_indices = list(range(max_running_requests))  # sorted
        self._in_flight: deque[_ScheduledRows] = deque()  # oldest step first
        self._finished_constrained: list[int] = []
        self._prefix_hit_tokens = self._preemptions = 0
        self.has_drafts = False  # set by the caller that gives any sequence a draft
        self.on_end: Callable[[Sequence], None] | None = None  # called as a running one ends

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
        self.pool.flush()
        if self.states:
            self.states.flush()
        if self.images:
            self.images.flush(self.running)

    def submit(self, request: Submit) -> None:
        self.enqueue(self.new_sequence(request, root_hash(request.cache_salt, request.adapter)))

    def new_sequence(self, request: Submit, root: bytes) -> Sequence:
        """Give a request its seed and its place in the order. `root` starts its prefix hashes."""
        seed = request.sampling.seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        order = self._priority_sign * request.priority, next(self._arrivals)
        return Sequence(request, seed, order, root)

    def enqueue(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def has(self, sequence_id: int) -> bool:
        return sequence_id in self._running or sequence_id in self._waiting

    def lacks_adapter_slot(self, adapter: int) -> bool:
        """Return True if the running sequences' other adapters leave no slot for this one."""
        if not adapter:
            return False
        others = {other.request.adapter for other in self._running.values()} - {0, adapter}
        return len(others) >= self._adapter_slots

    def remove(self, sequence_id: int) -> None:
        if sequence := self._running.pop(sequence_id, None):
            page, count = divmod(sequence.num_computed, PAGE_SIZE)
            if count:
                self._cache_page(sequence, page, count)
            self._release(sequence)
            if self.on_end:
                self.on_end(sequence)
        if (sequence := sequence or self._waiting.pop(sequence_id)) and sequence.request.grammar:
            self._finished_constrained.append(sequence_id)

    def is_running(self, sequence: Sequence) -> bool:
        return self._running.get(sequence.request.id) is sequence

    @property
    def running(self) -> Iterable[Sequence]:
        return self._running.values()

    def constrained_sequences(self) -> list[Sequence]:
        """Return the sequences that may sample under a mask in the latest batch."""
        return [
            sequence
            for sequence, row in self._in_flight[-1]
            if sequence.may_need_masks
            and row.samples
            and not row.is_draft
            and sequence.needs_mask()
        ]

    def reserve_draft_pages(self, sequence: Sequence, count: int) -> int:
        """Find spare pages for `count` draft tokens, and return how many tokens fit."""
        if not self.is_running(sequence):
            return 0
        known, count = len(sequence.tokens), min(count, sequence.max_draft_tokens)
        missing = -(-(known + count) // PAGE_SIZE) - len(sequence.pages)
        if 0 < missing <= self.pool.available - len(self._running):  # leave one for each sequence
            sequence.pages += self.pool.acquire([], missing) or ()
        return max(0, min(count, len(sequence.pages) * PAGE_SIZE - known))

    def take_finished_constrained(self) -> list[int]:
        """Return the ids of the sequences with a grammar that have ended since the last call."""
        ended, self._finished_constrained = self._finished_constrained, []
        return ended

    def schedule(self, *, is_encoding: bool = False) -> SchedulerOutput | None:
        """Return the next batch, or None if nothing can run before the one in flight finishes.

        With `is_encoding`, a slice of an image's encoding has taken half of this step's time.
        """
        if not self._grow_running():
            return None
        batch, decodes, chunks = SchedulerOutput([]), _ScheduledRows(), _ScheduledRows()
        # Only prompts count: a decode always runs.
        budget = -(-self._chunked_prefill_size // (2 if is_encoding else 1))
        for sequence in self._running.values():
            if sequence.length - sequence.num_scheduled == 1 and not sequence.has_images_left:
                decodes.append((sequence, sequence.next_row(1)))
            else:
                budget -= self._add_prefill(sequence, budget, decodes, chunks)
        while self._waiting and budget > 0:
            if (admitted := self._admit_next(batch, is_encoding=is_encoding)) is None:
                break
            budget -= self._add_prefill(admitted, budget, decodes, chunks)
        if not (work := decodes + chunks):
            return batch if batch.new_requests else None
        if states := self.states:
            work = [(sequence, states.assign(sequence, row)) for sequence, row in work]
        if self.has_drafts:
            work, self.has_drafts = self._with_drafts(work), False
        self._in_flight.append(work)
        batch.rows.extend([row for _, row in work])
        return batch

    def finish(self, results: list[RowResult]) -> list[Output]:
        """Record the results of the oldest batch in flight, and free the sequences that end."""
        outputs, work, states = [], self._in_flight.popleft(), self.states
        for (sequence, row), result in zip(work, results, strict=True):
            if self._running.get(sequence.request.id) is not sequence:
                continue  # it stopped, or was aborted, after this step was scheduled
            if row.is_draft:
                if not sequence.accept(row):
                    continue
                if states:
                    states.accept(sequence, row)
            output = sequence.advance(row, result)
            if (first := row.position // PAGE_SIZE) < (end := sequence.num_computed // PAGE_SIZE):
                for page in range(first, end):
                    self._cache_page(sequence, page, PAGE_SIZE)
            if states:
                states.add_to_cache(sequence, row)
            if output is not None:
                outputs.append(output)
                if output.finish is not None:
                    self.remove(output.id)
        if states:
            for _, row in work:
                states.finish(row)
        return outputs

    def _add_prefill(
        self, sequence: Sequence, budget: int, decodes: _ScheduledRows, chunks: _ScheduledRows
    ) -> int:
        """Schedule the next part of a prompt, and return how much of the budget that uses."""
        count = remaining = sequence.length - sequence.num_scheduled
        if remaining > 1 and not self._disable_chunked_prefill:
            count = min(remaining, budget)
        spans: tuple[ImageSpan, ...] = ()
        if sequence.has_images_left:
            assert self.images is not None
            count = min(count, self.images.ready_tokens(sequence))
            spans = self.images.spans(sequence, count)
        if count:
            (decodes if count == 1 else chunks).append((sequence, sequence.next_row(count, spans)))
        return count if remaining > 1 else 0

    def _with_drafts(self, work: _ScheduledRows) -> _ScheduledRows:
        """Add a row for each draft token, and cut each `draft` to the tokens that get a row."""
        extended = _ScheduledRows()
        for sequence, row in work:
            extended.append((sequence, row))
            if sequence.draft:
                rows = sequence.draft_rows()
                rows = self.states.assign_draft(rows) if self.states else rows
                del sequence.draft[len(rows) :]
                extended += [(sequence, draft_row) for draft_row in rows]
        return extended

    def _grow_running(self) -> bool:
        """Find a page for each next token. Return False to wait for the batch in flight."""
        running = self._running.values()
        for sequence in [seq for seq in running if seq.length > len(seq.pages) * PAGE_SIZE]:
            while sequence.request.id in self._running:
                if (pages := self.pool.acquire([], sequence.pages_needed)) is not None:
                    sequence.pages += pages
                    break
                if self._in_flight:  # it may free pages, and a victim must know all its tokens
                    return False
                self._preempt_last()
        return True

    def _preempt_last(self) -> None:
        sequence = max(self._running.values(), key=attrgetter("order"))
        del self._running[sequence.request.id]
        self._release(sequence)
        self._waiting.add(sequence)
        self._preemptions += 1

    def _admit_next(self, batch: SchedulerOutput, *, is_encoding: bool) -> Sequence | None:
        """Start the first waiting sequence, or one that may overtake it, and return that one."""
        first = self._waiting.first()
        if self.lacks_adapter_slot(first.request.adapter):
            other = self._waiting.first_without_adapter()
        elif self._admit(first, batch):
            return first
        elif is_encoding and first.request.images:
            # It may be waiting to share another sequence's image, whose encoding can take seconds.
            other = self._waiting.first_without_images()
        else:
            return None
        if other is None or self.lacks_adapter_slot(other.request.adapter):
            return None
        return other if self._admit(other, batch) else None

    def _admit(self, sequence: Sequence, batch: SchedulerOutput) -> bool:
        """Start a sequence if it fits. It shares cached full pages, and copies a partial match."""
        free, is_processed = self._free_indices, needs_logits_processor(sequence.request.sampling)
        if not free or (is_processed and free[0] >= MAX_PROCESSED_REQUESTS):
            return False
        max_cached, shared = sequence.max_cached_tokens, list[int]()
        while len(shared) < max_cached // PAGE_SIZE:
            if (page := self.pool.lookup(sequence.prefix_hash(len(shared) + 1))) is None:
                if self._is_in_flight(sequence, len(shared) + 1):
                    return False  # waiting for one step costs less than computing it again
                if self._shares_pending_image_pages(sequence, len(shared) + 1):
                    return False  # so that the n samples of a prompt share its image's pages
                break
            shared.append(page)
        if (states := self.states) is None:
            full = len(shared)
            parent, tokens = sequence.prefix_hash(full), sequence.page_tokens(full)
            partial, source = self.pool.best_partial_match(parent, tokens)
        elif (usable := states.usable_pages(sequence, len(shared))) is None:
            return False
        else:
            full, partial, source = usable, 0, 0
        if (pages := self.pool.acquire(shared[:full], sequence.pages_needed - full)) is None:
            return False
        if states and not states.start(sequence, full, max(len(shared), sequence.num_saved_pages)):
            self.pool.release(pages)
            return False
        cached = min(full * PAGE_SIZE + partial, max_cached)
        if cached > full * PAGE_SIZE:
            batch.page_copies.append((source, pages[full]))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self._prefix_hit_tokens += cached
        index = free.pop(0 if is_processed else -1)  # the logits processor needs a low index
        batch.new_requests.append(sequence.start(index, pages, cached))
        self._waiting.pop(sequence.request.id)
        self._running[sequence.request.id] = sequence
        return True

    def _is_in_flight(self, sequence: Sequence, pages: int) -> bool:
        """Return True if a batch in flight completes this sequence's first `pages` pages."""
        end = pages * PAGE_SIZE
        return self._prefix_cache and any(
            row.position < end <= min(row.position + len(row.tokens), len(other.tokens))
            and other.prefix_hash(pages) == sequence.prefix_hash(pages)
            for work in self._in_flight
            for other, row in work
        )

    def _shares_pending_image_pages(self, sequence: Sequence, pages: int) -> bool:
        """Return True if a running sequence with images will compute these first `pages` too."""
        return (self._prefix_cache and bool(sequence.request.images)) and any(
            other.request.images
            and other.num_computed < pages * PAGE_SIZE <= len(other.request.prompt)
            and other.prefix_hash(pages) == sequence.prefix_hash(pages)
            for other in self._running.values()
        )

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.draft = [], []
        if self.states:
            self.states.release(sequence)
        insort(self._free_indices, sequence.request_index)

    def _cache_page(self, sequence: Sequence, page: int, count: int) -> None:
        if self._prefix_cache:
            tokens = sequence.page_tokens(page)[:count]
            self.pool.add_to_cache(sequence.pages[page], sequence.prefix_hash(page), tokens)

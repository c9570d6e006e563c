"""Allocates recurrent state slots for the scheduler, and keeps their part of the prefix cache.

A recurrent layer summarizes a whole prefix in one state, so cached pages are usable only up to a
*saved state*: the state at the end of a page. A row reads one state slot, and any of its tokens can
write another. So saving or using a state copies nothing and splits no chunk. Each draft token
writes a state slot, and the next step reads that of the last accepted token.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from server.core.config import PAGE_SIZE
from server.engine.batch import EMPTY_STATE, PREVIOUS_ROW, RESERVED_STATES, Row, StateSlots
from server.engine.sequence import Sequence

# A chat's next turn may not repeat the last few tokens of its prompt, such as an opening <think>.
_REWRITTEN_TOKENS = 8


@dataclass
class _SequenceStates:
    own_slot: int
    latest_slot: int  # what the next row reads: `own_slot`, a saved state or `EMPTY_STATE`
    planned: set[int]  # the page counts at which the prompt will save states
    reply_hash: bytes | None = None  # of its latest saved state past the prompt; only one is kept


class StatePool:
    """Each running sequence owns a state slot, and saved states fill the rest until evicted.

    A state slot is free only if no sequence or row in flight references it, and it is not saved.
    """

    def __init__(self, size: int, *, saves_states: bool) -> None:
        self._saves_states = saves_states
        # A stack, so that a light load touches little memory.
        self._free = list(reversed(range(RESERVED_STATES, RESERVED_STATES + size)))
        self._ref_counts: Counter[int] = Counter()
        self._saved_states: OrderedDict[bytes, int] = OrderedDict()  # by prefix hash, LRU first
        self._hashes: dict[int, bytes] = {}  # by state slot
        self._running: dict[Sequence, _SequenceStates] = {}

    def lookup(self, digest: bytes) -> int | None:
        return self._saved_states.get(digest)

    def add_restored(self, digest: bytes, slot: int) -> None:
        if digest not in self._saved_states:
            self._saved_states[digest], self._hashes[slot] = slot, digest

    def pages_up_to_last_state(self, sequence: Sequence, pages: int) -> int:
        while pages and sequence.prefix_hash(pages) not in self._saved_states:
            pages -= 1
        return pages

    def usable_pages(self, sequence: Sequence, cached: int) -> int | None:
        """Count the cached pages up to the last saved state, or None if a later one is due."""
        usable = self.pages_up_to_last_state(sequence, cached)
        most = sequence.max_cached_tokens // PAGE_SIZE
        is_coming = any(
            usable < pages <= most and other.prefix_hash(pages) == sequence.prefix_hash(pages)
            for other, running in self._running.items()
            for pages in running.planned
        )
        return None if is_coming else usable

    def start(self, sequence: Sequence, usable: int, cached: int) -> bool:
        """Start from the saved state after `usable` pages. Return False if no state slot is free.

        The sequence will save a state near the end of its prompt, and one where it diverges
        from the `cached` pages.
        """
        first = self._saved_states[sequence.prefix_hash(usable)] if usable else EMPTY_STATE
        self._ref_counts[first] += 1
        if (own_slot := self.acquire()) is None:
            self.release_slot(first)
            return False
        if usable:
            self._saved_states.move_to_end(sequence.prefix_hash(usable))
        near_end = (len(sequence.request.prompt) - _REWRITTEN_TOKENS) // PAGE_SIZE
        candidates = (cached, near_end) if self._saves_states else ()
        planned = {pages for pages in candidates if pages > usable}
        self._running[sequence] = _SequenceStates(own_slot, first, planned)
        return True

    def assign(self, sequence: Sequence, row: Row) -> Row:
        """Give a row its state slots, which it references until `finish`."""
        running, end = self._running[sequence], row.position + len(row.tokens)
        lengths = (pages * PAGE_SIZE for pages in running.planned)
        wanted = {length for length in lengths if row.position < length <= end}
        if self._saves_states and end > len(sequence.request.prompt) and not end % PAGE_SIZE:
            wanted.add(end)
        writes = {}
        for length in sorted(wanted):
            if (slot := self.acquire()) is not None:
                writes[length - 1 - row.position] = slot
        if (last := len(row.tokens) - 1) not in writes:
            writes[last] = running.own_slot
            self._ref_counts[running.own_slot] += 1
        # The sequence's reference to `read` passes to the row.
        read, running.latest_slot = running.latest_slot, writes[last]
        self._ref_counts[running.latest_slot] += 1
        return replace(row, state=StateSlots(read, tuple(writes.items())))

    def assign_draft(self, rows: list[Row]) -> list[Row]:
        """Give each row of a draft a state slot, and drop the rows for which there is none."""
        slots = iter(self.acquire, None)
        return [
            replace(row, state=StateSlots(PREVIOUS_ROW, ((0, slot),)))
            for row, slot in zip(rows, slots, strict=False)
        ]

    def accept(self, sequence: Sequence, row: Row) -> None:
        """Continue the sequence from the state after this row of its draft."""
        assert row.state is not None
        running, ((_, slot),) = self._running[sequence], row.state.writes
        self._ref_counts[slot] += 1
        self.release_slot(running.latest_slot)
        running.latest_slot = slot

    def add_to_cache(self, sequence: Sequence, row: Row) -> None:
        """Offer a finished row's saved states to later prompts."""
        assert row.state is not None
        running, computed = self._running[sequence], sequence.num_computed
        running.planned = {pages for pages in running.planned if pages * PAGE_SIZE > computed}
        for offset, slot in row.state.writes:
            length = row.position + offset + 1
            if slot == running.own_slot or length > computed:
                continue
            if length % PAGE_SIZE or not self._saves_states:  # written for a draft token
                continue
            if (digest := sequence.prefix_hash(length // PAGE_SIZE)) in self._saved_states:
                continue
            self._saved_states[digest], self._hashes[slot] = slot, digest
            if length > len(sequence.request.prompt):
                if running.reply_hash and running.reply_hash in self._saved_states:
                    self._evict(running.reply_hash)
                running.reply_hash = digest

    def finish(self, row: Row) -> None:
        """Drop a row's references. Call this even if its sequence has ended."""
        assert row.state is not None
        if row.state.read != PREVIOUS_ROW:
            self.release_slot(row.state.read)
        for _, slot in row.state.writes:
            self.release_slot(slot)

    def release(self, sequence: Sequence) -> None:
        running = self._running.pop(sequence)
        self.release_slot(running.latest_slot)
        self.release_slot(running.own_slot)

    def flush(self) -> None:
        for digest in list(self._saved_states):
            self._evict(digest)

    def acquire(self) -> int | None:
        if not self._free:
            idle = (slot for slot in self._saved_states.values() if slot not in self._ref_counts)
            if (victim := next(idle, None)) is None:
                return None
            self._evict(self._hashes[victim])
        self._ref_counts[slot := self._free.pop()] += 1
        return slot

    def release_slot(self, slot: int) -> None:
        self._ref_counts[slot] -= 1
        if not self._ref_counts[slot]:
            del self._ref_counts[slot]
            if slot != EMPTY_STATE and slot not in self._hashes:
                self._free.append(slot)

    def _evict(self, digest: bytes) -> None:
        del self._hashes[slot := self._saved_states.pop(digest)]
        if slot not in self._ref_counts:
            self._free.append(slot)

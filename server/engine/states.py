"""Who holds which slot of recurrent state, and which slots can serve a later prompt.

A recurrent layer sums up a whole prefix in one state, so a cached page is of use only up to a
*snapshot*: the state at the end of that page. A row reads its state from one slot, and any of its
tokens can write it to another. Taking a snapshot, or starting from one, therefore copies nothing
and cuts no chunk. Each token of a draft writes a slot, and the next step reads the last good one.

A running sequence has a slot of its own. Snapshots take the rest, least recently used out first.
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
class _Running:
    own: int
    latest: int  # has the state that the next row starts from: `own`, a snapshot, or the empty one
    planned: set[int]  # snapshots to come in the prompt, by their number of pages
    reply_key: bytes | None = None  # of its one snapshot past the prompt


class StatePool:
    def __init__(self, size: int, *, snapshots: bool) -> None:
        self.size, self._takes_snapshots = size, snapshots
        # A stack, so that memory is touched only as load needs.
        self._free = list(reversed(range(RESERVED_STATES, RESERVED_STATES + size)))
        self._holders: Counter[int] = Counter()  # sequences, and rows in flight
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # by page key; LRU first
        self._keys: dict[int, bytes] = {}  # by slot
        self._running: dict[Sequence, _Running] = {}

    def usable_pages(self, sequence: Sequence, cached: int) -> int | None:
        """How many of its `cached` pages end in a snapshot. None if a better one is on its way."""
        found = (n for n in range(cached, 0, -1) if sequence.key(n) in self._snapshots)
        usable, most = next(found, 0), sequence.reusable_tokens // PAGE_SIZE
        is_coming = any(
            usable < pages <= most and other.key(pages) == sequence.key(pages)
            for other, running in self._running.items()
            for pages in running.planned
        )
        return None if is_coming else usable

    def start(self, sequence: Sequence, usable: int, cached: int) -> bool:
        """From the snapshot after `usable` pages. False if no slot can be had.

        It will take one near its prompt's end, and one where it parts from the `cached` pages.
        """
        first = self._snapshots[sequence.key(usable)] if usable else EMPTY_STATE
        self._holders[first] += 1
        if (own := self._acquire()) is None:
            self._let_go(first)
            return False
        if usable:
            self._snapshots.move_to_end(sequence.key(usable))
        near_end = (len(sequence.request.prompt) - _REWRITTEN_TOKENS) // PAGE_SIZE
        planned = {n for n in (cached, near_end) if n > usable and self._takes_snapshots}
        self._running[sequence] = _Running(own, first, planned)
        return True

    def assign(self, sequence: Sequence, row: Row) -> Row:
        """The row with its slots, which it holds until `finish`."""
        running, end = self._running[sequence], row.position + len(row.tokens)
        wanted = {n * PAGE_SIZE for n in running.planned if row.position < n * PAGE_SIZE <= end}
        if self._takes_snapshots and end > len(sequence.request.prompt) and not end % PAGE_SIZE:
            wanted.add(end)
        writes = {}
        for length in sorted(wanted):
            if (slot := self._acquire()) is not None:
                writes[length - 1 - row.position] = slot
        if (last := len(row.tokens) - 1) not in writes:
            writes[last] = running.own
            self._holders[running.own] += 1
        read, running.latest = running.latest, writes[last]  # the hold on `read` passes to the row
        self._holders[running.latest] += 1
        return replace(row, state=StateSlots(read, tuple(writes.items())))

    def assign_draft(self, rows: list[Row]) -> list[Row]:
        """As many of a draft's rows as there are slots for, each with its own."""
        slots = iter(self._acquire, None)
        return [
            replace(row, state=StateSlots(PREVIOUS_ROW, ((0, slot),)))
            for row, slot in zip(rows, slots, strict=False)
        ]

    def accept(self, sequence: Sequence, row: Row) -> None:
        """The sequence goes on from the state after that row of its draft."""
        assert row.state is not None
        running, ((_, slot),) = self._running[sequence], row.state.writes
        self._holders[slot] += 1
        self._let_go(running.latest)
        running.latest = slot

    def publish(self, sequence: Sequence, row: Row) -> None:
        """Offers a finished row's snapshots to later prompts."""
        assert row.state is not None
        running = self._running[sequence]
        running.planned = {n for n in running.planned if n * PAGE_SIZE > sequence.computed}
        for offset, slot in row.state.writes:
            length = row.position + offset + 1
            if slot == running.own or length > sequence.computed:
                continue
            if length % PAGE_SIZE or not self._takes_snapshots:  # a draft's
                continue
            if (key := sequence.key(length // PAGE_SIZE)) in self._snapshots:
                continue
            self._snapshots[key], self._keys[slot] = slot, key
            if length > len(sequence.request.prompt):
                if running.reply_key and running.reply_key in self._snapshots:
                    self._forget(running.reply_key)
                running.reply_key = key

    def finish(self, row: Row) -> None:
        """For every row, even one whose sequence has ended."""
        assert row.state is not None
        if row.state.read != PREVIOUS_ROW:
            self._let_go(row.state.read)
        for _, slot in row.state.writes:
            self._let_go(slot)

    def release(self, sequence: Sequence) -> None:
        running = self._running.pop(sequence)
        self._let_go(running.latest)
        self._let_go(running.own)

    def flush(self) -> None:
        for key in list(self._snapshots):
            self._forget(key)

    def _acquire(self) -> int | None:
        if not self._free:
            idle = (key for key, slot in self._snapshots.items() if slot not in self._holders)
            if (key := next(idle, None)) is None:
                return None
            self._forget(key)
        self._holders[slot := self._free.pop()] += 1
        return slot

    def _let_go(self, slot: int) -> None:
        self._holders[slot] -= 1
        if not self._holders[slot]:
            del self._holders[slot]
            if slot != EMPTY_STATE and slot not in self._keys:
                self._free.append(slot)

    def _forget(self, key: bytes) -> None:
        del self._keys[slot := self._snapshots.pop(key)]
        if slot not in self._holders:
            self._free.append(slot)

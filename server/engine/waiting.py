"""The scheduler's queue of waiting sequences, sorted by priority and then by arrival."""

from bisect import bisect_left, insort
from operator import attrgetter

from server.engine.sequence import Sequence

_ORDER = attrgetter("order")


class WaitingQueue:
    def __init__(self) -> None:
        self._sorted: list[Sequence] = []
        self._by_id: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def first(self) -> Sequence:
        return self._sorted[0]

    def first_without_adapter(self) -> Sequence | None:
        return next((sequence for sequence in self._sorted if not sequence.request.adapter), None)

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.request.id] = sequence
        insort(self._sorted, sequence, key=_ORDER)

    def pop(self, sequence_id: int) -> Sequence | None:
        if (sequence := self._by_id.pop(sequence_id, None)) is not None:
            del self._sorted[bisect_left(self._sorted, sequence.order, key=_ORDER)]
        return sequence

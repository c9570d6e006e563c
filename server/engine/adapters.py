"""Assigns adapters to adapter slots. Every rank makes the same choices, from the batch alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from server.core.device import HostArrays
from server.engine.batch import Row

if TYPE_CHECKING:
    from server.layers.lora.slots import AdapterWeights, LoraSlots


class AdapterCache:
    """The device runs work in order, so a slot may be rewritten while a step in flight uses it."""

    def __init__(self, slots: LoraSlots, find: Callable[[int], AdapterWeights]) -> None:
        self.slots, self.find = slots, find
        self._assigned: OrderedDict[int, int] = OrderedDict()  # adapter to slot, LRU first

    def assign_slots(self, adapters: Sequence[int]) -> list[int]:
        """Return each adapter's slot, evicting the least recently used. Adapter 0 has slot 0."""
        assigned, needed = self._assigned, dict.fromkeys(filter(None, adapters))
        assert len(needed) <= self.slots.count
        for adapter in filter(assigned.__contains__, needed):
            assigned.move_to_end(adapter)
        for adapter in [adapter for adapter in needed if adapter not in assigned]:
            if len(assigned) == self.slots.count:
                assigned.popitem(last=False)
            adapter_slot = min({*range(1, self.slots.count + 1)}.difference(assigned.values()))
            self.slots.write(adapter_slot, self.find(adapter))
            assigned[adapter] = adapter_slot
        return [assigned.get(adapter, 0) for adapter in adapters]

    def evict(self, adapter: int) -> None:
        self._assigned.pop(adapter, None)

    def prepare(self, rows: list[Row], arrays: HostArrays) -> None:
        """Add each token's adapter slot to the step's upload, if any row has an adapter."""
        if any(slots := self.assign_slots([row.adapter for row in rows])):
            pairs = zip(slots, rows, strict=True)
            arrays.int32["adapter_slots"] = [slot for slot, row in pairs for _ in row.tokens]

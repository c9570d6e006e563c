"""Which adapter is in which slot. Each rank decides that for itself, from the batch alone."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace

from server.core.forward_batch import ForwardBatch
from server.engine.batch import Row
from server.engine.transfer import Upload
from server.layers.lora.slots import AdapterWeights, LoraSlots


class AdapterCache:
    """The device runs in order, so a slot may be written while the last step still has it."""

    def __init__(self, slots: LoraSlots, find: Callable[[int], AdapterWeights]) -> None:
        self.slots, self.find = slots, find
        self._placed: OrderedDict[int, int] = OrderedDict()  # slots by adapter; LRU first

    def assign_slots(self, adapters: Sequence[int]) -> list[int]:
        """The slot of each, or 0 for 0. One that has none takes the least recently used."""
        placed, wanted = self._placed, dict.fromkeys(filter(None, adapters))
        assert len(wanted) <= self.slots.count
        for adapter in filter(placed.__contains__, wanted):
            placed.move_to_end(adapter)
        for adapter in [each for each in wanted if each not in placed]:
            if len(placed) == self.slots.count:
                placed.popitem(last=False)
            slot = min({*range(1, self.slots.count + 1)}.difference(placed.values()))
            self.slots.write(slot, self.find(adapter))
            placed[adapter] = slot
        return [placed.get(adapter, 0) for adapter in adapters]

    def forget(self, adapter: int) -> None:
        self._placed.pop(adapter, None)

    def stage(
        self, rows: list[Row], inputs: Callable[[], ForwardBatch], upload: Upload
    ) -> Callable[[], ForwardBatch]:
        """The result gives those inputs, with each token's slot."""
        slots = self.assign_slots([row.adapter for row in rows])
        if not any(slots):
            return inputs
        by_token = upload.ints([s for s, row in zip(slots, rows, strict=True) for _ in row.tokens])
        return lambda: replace(inputs(), adapter_slots=by_token())

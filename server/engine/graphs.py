"""Decode steps as graphs, over buffers that never move."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from server.core.config import PAGE_SIZE
from server.core.forward_batch import ForwardBatch, StateIndices
from server.core.kernels import Graph, Recorder
from server.engine.batch import EMPTY_STATE, SCRATCH_PAGE


def graph_sizes(largest: int) -> list[int]:
    """Largest first, so that the later graphs fit in the memory that the first one took."""
    sizes = {1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, largest, 64), largest}
    return sorted((size for size in sizes if size <= largest), reverse=True)


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[ForwardBatch], Tensor],
        recorder: Recorder,
        *,
        largest: int,
        context_length: int,
        device: torch.device,
        has_adapters: bool = False,
        recurrent: bool = False,
    ) -> None:
        self.sizes = graph_sizes(largest) if recorder.pads else [largest]
        self.captured: dict[int, Graph] = {}
        self.pads, self.tolerance = recorder.pads, recorder.tolerance
        self._forward, self._record = forward, recorder.record

        def buffer(*shape: int) -> Tensor:
            return torch.zeros(largest, *shape, dtype=torch.int32, device=device)

        pages = -(-context_length // PAGE_SIZE)
        self.buffers = ForwardBatch(buffer(), buffer(), buffer(), buffer(), buffer(pages))
        if has_adapters:
            self.buffers = replace(self.buffers, adapter_slots=buffer())
        if recurrent:
            self.buffers = replace(self.buffers, states=StateIndices(buffer(), buffer()))

    @property
    def missing(self) -> list[int]:
        return [size for size in self.sizes if size not in self.captured]

    def capture(self, size: int) -> None:
        self._pad(0, size)
        batch = self.first_rows(size)
        self.captured[size] = self._record(lambda: self._forward(batch))

    def size_for(self, rows: int) -> int | None:
        return min((size for size in self.captured if size >= rows), default=None)

    def first_rows(self, rows: int) -> ForwardBatch:
        b = self.buffers
        return ForwardBatch(
            b.tokens[:rows],
            b.positions[:rows],
            b.slots[:rows],
            b.lengths[:rows],
            b.page_table[:rows],
            adapter_slots=None if b.adapter_slots is None else b.adapter_slots[:rows],
            states=b.states and StateIndices(b.states.reads[:rows], b.states.writes[:rows]),
        )

    def run(self, batch: ForwardBatch, size: int) -> Tensor:
        """The logits are good until the next run, and the caller may overwrite them."""
        rows, pages = batch.page_table.shape
        static = self.first_rows(rows)
        static.tokens.copy_(batch.tokens, non_blocking=True)
        static.positions.copy_(batch.positions, non_blocking=True)
        static.slots.copy_(batch.slots, non_blocking=True)
        static.lengths.copy_(batch.lengths, non_blocking=True)
        static.page_table[:, :pages].copy_(batch.page_table, non_blocking=True)
        if (slots := self.buffers.adapter_slots) is not None:
            slots.zero_()  # the padding rows' too
            if batch.adapter_slots is not None:
                slots[:rows].copy_(batch.adapter_slots, non_blocking=True)
        if static.states and batch.states:
            static.states.reads.copy_(batch.states.reads, non_blocking=True)
            static.states.writes.copy_(batch.states.writes, non_blocking=True)
        if self.pads and rows < size:
            self._pad(rows, size)
        return self.captured[size].replay(rows)

    def _pad(self, start: int, stop: int) -> None:
        """Padding rows keep their last token and position. Their KV goes to the scratch page."""
        self.buffers.slots[start:stop] = SCRATCH_PAGE * PAGE_SIZE
        self.buffers.lengths[start:stop] = 1
        self.buffers.page_table[start:stop, 0] = SCRATCH_PAGE
        for slots in self.buffers.states or ():
            slots[start:stop] = EMPTY_STATE

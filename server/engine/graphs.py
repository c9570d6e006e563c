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
            self.buffers = replace(self.buffers, state_indices=StateIndices(buffer(), buffer()))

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
            b.input_ids[:rows],
            b.positions[:rows],
            b.slot_mapping[:rows],
            b.seq_lens[:rows],
            b.page_table[:rows],
            adapter_slots=None if b.adapter_slots is None else b.adapter_slots[:rows],
            state_indices=b.state_indices
            and StateIndices(b.state_indices.reads[:rows], b.state_indices.writes[:rows]),
        )

    def run(self, batch: ForwardBatch, size: int) -> Tensor:
        """The logits are good until the next run, and the caller may overwrite them."""
        rows, pages = batch.page_table.shape
        static = self.first_rows(rows)
        static.input_ids.copy_(batch.input_ids, non_blocking=True)
        static.positions.copy_(batch.positions, non_blocking=True)
        static.slot_mapping.copy_(batch.slot_mapping, non_blocking=True)
        static.seq_lens.copy_(batch.seq_lens, non_blocking=True)
        static.page_table[:, :pages].copy_(batch.page_table, non_blocking=True)
        if (slots := self.buffers.adapter_slots) is not None:
            slots.zero_()  # the padding rows' too
            if batch.adapter_slots is not None:
                slots[:rows].copy_(batch.adapter_slots, non_blocking=True)
        if static.state_indices and batch.state_indices:
            static.state_indices.reads.copy_(batch.state_indices.reads, non_blocking=True)
            static.state_indices.writes.copy_(batch.state_indices.writes, non_blocking=True)
        if self.pads and rows < size:
            self._pad(rows, size)
        return self.captured[size].replay(rows)

    def _pad(self, start: int, stop: int) -> None:
        """Padding rows keep their last token and position. Their KV goes to the scratch page."""
        self.buffers.slot_mapping[start:stop] = SCRATCH_PAGE * PAGE_SIZE
        self.buffers.seq_lens[start:stop] = 1
        self.buffers.page_table[start:stop, 0] = SCRATCH_PAGE
        for slots in self.buffers.state_indices or ():
            slots[start:stop] = EMPTY_STATE

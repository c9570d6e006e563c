"""Captures a runner's decode steps as graphs, and replays them over static input buffers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from server.core.buffer import Buffer
from server.core.config import PAGE_SIZE
from server.core.device import Device
from server.core.forward_batch import ForwardBatch, StateIndices
from server.core.kernels import Graph, Recorder
from server.engine.batch import EMPTY_STATE, SCRATCH_PAGE

if TYPE_CHECKING:
    from server.models.decoder import Decoder


class BaseRunner(ABC):
    """A model with its caches and graphs: the target model, or its draft."""

    def __init__(
        self, model: Decoder, kv_pool: Buffer, states: Mapping[int, Buffer], device: Device
    ) -> None:
        """`states` has each recurrent layer's state slots. `kv_pool` has the other layers."""
        self.model, self.device = model, device
        self.caches = [kv_pool[layer] for layer in range(len(kv_pool))]
        for layer, state_slots in sorted(states.items()):
            self.caches.insert(layer, state_slots)
        self.kv_pool = kv_pool  # [layers, slots, 2 * KV heads, head size]
        self.recurrent_layers = frozenset(states)
        self.graphs: DecodeGraphs | None = None

    @abstractmethod
    def run_eagerly(self, batch: ForwardBatch) -> Buffer:
        """Run what the graphs capture, without a graph. Return a row for each token."""

    def warm_up(self, batch: ForwardBatch) -> None:
        """Launch every kernel that a step of this size may launch."""
        if self.model.lora is not None:
            batch = replace(batch, adapter_slots=self.device.int_zeros(len(batch.input_ids)))
        self.run_eagerly(batch)


def graph_sizes(largest: int) -> list[int]:
    """List batch sizes from the largest down, so that later graphs reuse the first's memory."""
    sizes = {1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, largest, 64), largest}
    return sorted((size for size in sizes if size <= largest), reverse=True)


class DecodeGraphs:
    def __init__(
        self, runner: BaseRunner, recorder: Recorder, max_batch_size: int, context_length: int
    ) -> None:
        self.sizes = graph_sizes(max_batch_size) if recorder.pads else [max_batch_size]
        self.captured: dict[int, Graph] = {}
        self.pads, self.is_exact = recorder.pads, recorder.is_exact
        self._forward, self._record = runner.run_eagerly, recorder.record
        buffer = partial(runner.device.int_zeros, max_batch_size)
        self.buffers = ForwardBatch(
            input_ids=buffer(),
            positions=buffer(),
            slot_mapping=buffer(),
            seq_lens=buffer(),
            page_table=buffer(-(-context_length // PAGE_SIZE)),
            adapter_slots=buffer() if runner.model.lora is not None else None,
            state_indices=StateIndices(buffer(), buffer()) if runner.recurrent_layers else None,
            rope_positions=buffer() if runner.model.config.vision else None,
        )

    @property
    def missing(self) -> list[int]:
        return [size for size in self.sizes if size not in self.captured]

    def capture(self, size: int) -> None:
        self._pad(0, size)
        self.captured[size] = self._record(partial(self._forward, self._first_rows(size)))

    def size_for(self, rows: int) -> int | None:
        return min((size for size in self.captured if size >= rows), default=None)

    def run(self, batch: ForwardBatch, size: int) -> Buffer:
        """Replay a graph. The caller may overwrite the output, which lasts until the next run."""
        rows, pages = batch.page_table.shape
        static = self._first_rows(rows)
        static.input_ids.copy_(batch.input_ids, non_blocking=True)
        static.positions.copy_(batch.positions, non_blocking=True)
        if static.rope_positions is not None:
            static.rope_positions.copy_(batch.positions_for_rope(), non_blocking=True)
        static.slot_mapping.copy_(batch.slot_mapping, non_blocking=True)
        static.seq_lens.copy_(batch.seq_lens, non_blocking=True)
        static.page_table[:, :pages].copy_(batch.page_table, non_blocking=True)
        if (adapter_slots := self.buffers.adapter_slots) is not None:
            adapter_slots.fill_(0)  # for the padding rows too
            if batch.adapter_slots is not None:
                adapter_slots[:rows].copy_(batch.adapter_slots, non_blocking=True)
        if static.state_indices and batch.state_indices:
            static.state_indices.reads.copy_(batch.state_indices.reads, non_blocking=True)
            static.state_indices.writes.copy_(batch.state_indices.writes, non_blocking=True)
        if self.pads and rows < size:
            self._pad(rows, size)
        return self.captured[size].replay(rows)

    def _first_rows(self, rows: int) -> ForwardBatch:
        buffers, states = self.buffers, self.buffers.state_indices
        return ForwardBatch(
            buffers.input_ids[:rows],
            buffers.positions[:rows],
            buffers.slot_mapping[:rows],
            buffers.seq_lens[:rows],
            buffers.page_table[:rows],
            adapter_slots=None if buffers.adapter_slots is None else buffers.adapter_slots[:rows],
            state_indices=states and StateIndices(states.reads[:rows], states.writes[:rows]),
            rope_positions=None
            if buffers.rope_positions is None
            else buffers.rope_positions[:rows],
        )

    def _pad(self, start: int, stop: int) -> None:
        """Send these rows' writes to the scratch page. They keep their last token and position."""
        self.buffers.slot_mapping[start:stop].fill_(SCRATCH_PAGE * PAGE_SIZE)
        self.buffers.seq_lens[start:stop].fill_(1)
        self.buffers.page_table[start:stop, 0].fill_(SCRATCH_PAGE)
        for state_slots in self.buffers.state_indices or ():
            state_slots[start:stop].fill_(EMPTY_STATE)

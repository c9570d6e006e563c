"""Runs a batch through the draft model. Every rank finds the same tokens, so none are broadcast."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from server.core.buffer import Buffer
from server.core.device import HostArrays
from server.core.forward_batch import ForwardBatch
from server.core.sampler import SamplerLimits, SamplerOutput
from server.engine.batch import SchedulerOutput
from server.engine.graphs import BaseRunner
from server.engine.outputs import OutputLayout, StepOutputs

if TYPE_CHECKING:
    from server.engine.runner import ModelRunner
    from server.models.decoder import Decoder


class DraftRunner(BaseRunner):
    """Its KV pool has the same page numbers as the target model's, so they share a page table."""

    def __init__(
        self, model: Decoder, kv_pool: Buffer, states: Mapping[int, Buffer], target: ModelRunner
    ) -> None:
        super().__init__(model, kv_pool, states, target.device)
        self._table = target.table
        self._mtp_inputs = target.model.outputs  # the hidden states that an MTP layer reads
        self._sampler = target.device.sampler(SamplerLimits(model.config.vocab_size))

    def run_eagerly(self, batch: ForwardBatch) -> Buffer:
        """Return hidden states. Few rows need the head, which is most of an MTP layer's work."""
        return self.model(batch, self.caches)

    def warm_up(self, batch: ForwardBatch) -> None:
        self._sampler.argmax(self.model.logits(self.run_eagerly(batch)))

    def launch(self, batch: SchedulerOutput) -> StepOutputs:
        """Run a step whose outputs have only the rows that sample."""
        rows, device, arrays = batch.rows, self.device, HostArrays()
        shape = self._table.prepare(batch, arrays)
        ends = zip(rows, accumulate(len(row.tokens) for row in rows), strict=True)
        arrays.int32["logits_indices"] = [end - 1 for row, end in ends if row.samples]
        sampled = [row for row in rows if row.samples]
        arrays.int32["sampled_requests"] = [row.request_index for row in sampled]
        arrays.int32["next_slots"] = [
            self._table.slot(row.request_index, row.position + len(row.tokens)) for row in sampled
        ]
        tensors = device.upload(arrays)
        forward_batch = self._table.forward_batch(shape, tensors)
        if self.graphs and not shape.chunks and (size := self.graphs.size_for(len(rows))):
            hidden = self.graphs.run(forward_batch, size)
        else:
            hidden = self.run_eagerly(forward_batch)

        layout = OutputLayout(len(sampled), range(len(sampled)), {}, [], [])
        if not sampled:
            return StepOutputs(layout, None)
        hidden = device.gather(hidden, tensors["logits_indices"])
        if self._mtp_inputs is not None:  # these stand in for the target model's next outputs
            device.scatter(self._mtp_inputs, (tensors["next_slots"],), hidden)
        tokens = self._sampler.argmax(self.model.logits(hidden))
        self._table.keep_tokens(tensors["sampled_requests"], tokens)
        return StepOutputs.start(device, layout, SamplerOutput(tokens, None))

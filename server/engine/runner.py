"""Runs a scheduled batch on one rank: `prepare`, `forward`, `sample`.

Under tensor parallelism every rank runs the same batch, but only rank 0 samples and reads back.
None of the three methods waits for the device: only `StepOutputs.wait` does.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from server.core.buffer import Buffer
from server.core.config import PAGE_SIZE
from server.core.device import Device, HostArrays
from server.core.forward_batch import ForwardBatch
from server.core.sampler import LogprobsRequest, SamplerLimits, SamplerOutput, SamplingBatch
from server.engine.batch import Row, SchedulerOutput
from server.engine.graphs import BaseRunner
from server.engine.inputs import NO_IMAGES, BatchShape, RequestTable
from server.engine.outputs import OutputLayout, PromptSpan, StepOutputs

if TYPE_CHECKING:
    from server.engine.adapters import AdapterCache
    from server.engine.speculation.runner import DraftRunner
    from server.models.decoder import Decoder

_MAX_SPAN_TOKENS = 128  # the logits of a whole prefill chunk would take gigabytes


class StepInputs(NamedTuple):
    rows: list[Row]
    forward_batch: ForwardBatch
    tensors: dict[str, Buffer]  # everything in the step's one upload, by name
    graph_size: int | None  # the graph to replay, or None to run eagerly
    sampling_plan: Any  # from `Sampler.prepare`
    layout: OutputLayout


class ForwardOutputs(NamedTuple):
    inputs: StepInputs
    logits: Buffer | None  # for the rows that sample
    prompt_logprobs: list[SamplerOutput]  # for each of the layout's prompt spans
    pooled: Buffer | None  # for the rows that pool


def request_state_bytes(max_running_requests: int, context_length: int, vocab_size: int) -> int:
    """Compute the device memory that a runner keeps for its running requests."""
    limits = SamplerLimits(vocab_size, max_running_requests, context_length)
    return RequestTable.nbytes(max_running_requests, context_length) + 4 * prod(limits.state_shape)


class ModelRunner(BaseRunner):
    def __init__(
        self,
        model: Decoder,
        kv_pool: Buffer,
        states: Mapping[int, Buffer],
        device: Device,
        *,
        max_running_requests: int,
        context_length: int,
    ) -> None:
        super().__init__(model, kv_pool, states, device)
        self.adapters: AdapterCache | None = None
        self.draft: DraftRunner | None = None
        self.is_asynchronous = device.is_asynchronous
        self.table = RequestTable(device, max_running_requests, context_length)
        self._logprobs: dict[int, LogprobsRequest] = {}  # by request index, for those that ask
        limits = SamplerLimits(model.config.vocab_size, max_running_requests, context_length)
        samples = device.group.rank == 0 and model.config.head == "tokens"
        self.sampler = device.sampler(limits) if samples else None

    @property
    def all_runners(self) -> list[BaseRunner]:
        return [self, self.draft] if self.draft else [self]

    def launch(
        self, batch: SchedulerOutput, features: Mapping[int, Buffer] = NO_IMAGES
    ) -> ForwardOutputs:
        """Start a step. The caller passes the result to `sample` once it has any grammar masks."""
        return self.forward(self.prepare(batch, features))

    def start_requests(self, batch: SchedulerOutput) -> None:
        for request in batch.new_requests:
            self.table.start_request(request.index)
            self._logprobs.pop(request.index, None)
            if request.logprobs is not None:
                self._logprobs[request.index] = request.logprobs
            if self.sampler:
                self.sampler.add_request(request)
        for source, target in batch.page_copies:
            self._copy_page(source, target)

    def prepare(
        self, batch: SchedulerOutput, features: Mapping[int, Buffer] = NO_IMAGES
    ) -> StepInputs:
        """Gather the step's host arrays, upload them once, and update the device's tables."""
        rows, arrays = batch.rows, HostArrays()
        self.start_requests(batch)
        shape = self.table.prepare(batch, arrays)
        if self.adapters:
            self.adapters.prepare(rows, arrays)

        sampled = [number for number, row in enumerate(rows) if row.samples]
        sampling_batch, graph_size, plan = self._sampling_batch(rows, shape, sampled), None, None
        layout = OutputLayout(len(rows), sampled, {}, [], [])
        # A row of one token that samples is past the prompt's targets, so it needs no other output.
        if self.graphs and len(sampled) == len(rows) and not (shape.chunks or shape.image_spans):
            graph_size = self.graphs.size_for(len(rows))
        if graph_size is None:
            self._prepare_eager_outputs(rows, layout, arrays)
        if sampled and self.sampler:
            layout.logprobs.update(sampling_batch.logprobs)
            plan = self.sampler.prepare(sampling_batch, arrays)
        if sampled and self.is_asynchronous:
            arrays.int32["sampled_requests"] = sampling_batch.request_indices

        tensors = self.device.upload(arrays)
        forward_batch = self.table.forward_batch(shape, tensors, features)
        return StepInputs(rows, forward_batch, tensors, graph_size, plan, layout)

    def forward(self, inputs: StepInputs) -> ForwardOutputs:
        """Run the model, through a graph if one fits the batch."""
        batch, tensors, layout = inputs.forward_batch, inputs.tensors, inputs.layout
        if self.graphs and inputs.graph_size:
            return ForwardOutputs(inputs, self.graphs.run(batch, inputs.graph_size), [], None)
        hidden = self.model(batch, self.caches)
        logits, prompt_logprobs, pooled = None, [], None
        if layout.pooled_rows:
            counts = [inputs.rows[number].num_pooled for number in layout.pooled_rows]
            outputs = self._logits_at(tensors["pooled_indices"], hidden, batch)
            pooled = self.device.sum_rows(outputs, counts)
        for number, span in enumerate(layout.prompt_spans):
            # Every rank computes these logits, because the head has collectives.
            span_logits = self._logits_at(tensors[f"span_indices.{number}"], hidden, batch)
            if self.sampler:
                targets, top_count = tensors[f"span_targets.{number}"], span.request.top_count
                token_ids = tensors.get(f"span_token_ids.{span.row}")
                prompt_logprobs.append(
                    self.sampler.score(span_logits, targets, top_count, token_ids)
                )
        if layout.sampled_rows:
            logits = self._logits_at(tensors["logits_indices"], hidden, batch)
        return ForwardOutputs(inputs, logits, prompt_logprobs, pooled)

    def sample(self, outputs: ForwardOutputs, masks: Mapping[int, list[bytes]]) -> StepOutputs:
        """Sample the tokens, and start the step's one read back.

        `masks` maps a request index to its grammar's masks, one for each of the request's rows.
        Draft rows that the grammar has rejected have no mask.
        """
        inputs, logits, sampled = outputs.inputs, outputs.logits, None
        if logits is not None and self.sampler:
            row_masks = _masks_by_row(inputs, masks) if masks else {}
            sampled = self.sampler.sample(logits, inputs.sampling_plan, inputs.tensors, row_masks)
        if logits is not None and self.is_asynchronous:
            # The next batch may be scheduled before these tokens are read, so every rank keeps
            # them. The other ranks contribute zeros, which makes the sum a broadcast from rank 0.
            tokens = sampled.tokens if sampled else self.device.int_zeros(len(logits))
            tokens = self.device.group.all_reduce(tokens)
            self.table.keep_tokens(inputs.tensors["sampled_requests"], tokens)
        pooled = None if self.device.group.rank else outputs.pooled
        return StepOutputs.start(
            self.device, inputs.layout, sampled, outputs.prompt_logprobs, pooled
        )

    def launch_draft(self, batch: SchedulerOutput) -> StepOutputs:
        """Run a whole step of the draft model."""
        assert self.draft is not None
        return self.draft.launch(batch)

    def run_eagerly(self, batch: ForwardBatch) -> Buffer:
        return self.model.logits(self.model(batch, self.caches), batch.adapter_slots)

    def _prepare_eager_outputs(
        self, rows: list[Row], layout: OutputLayout, arrays: HostArrays
    ) -> None:
        """Choose the tokens whose logits are needed: to sample, to score a prompt, or to pool."""
        ends = list(accumulate(len(row.tokens) for row in rows))
        arrays.int32["logits_indices"] = [ends[number] - 1 for number in layout.sampled_rows]
        pooled_indices: list[int] = []
        for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
            if row.num_pooled:
                layout.pooled_rows.append(number)
                pooled_indices += range(end - row.num_pooled, end)
            for offset in range(0, len(row.targets), _MAX_SPAN_TOKENS):
                request = self._logprobs.get(row.request_index, LogprobsRequest())
                targets = row.targets[offset : offset + _MAX_SPAN_TOKENS]
                span = len(layout.prompt_spans)
                first = end - len(row.tokens) + row.targets_offset + offset
                arrays.int32[f"span_indices.{span}"] = range(first, first + len(targets))
                arrays.int32[f"span_targets.{span}"] = targets
                if request.token_ids:
                    arrays.int32[f"span_token_ids.{number}"] = request.token_ids
                layout.prompt_spans.append(PromptSpan(number, request))
        if pooled_indices:
            arrays.int32["pooled_indices"] = pooled_indices

    def _sampling_batch(
        self, rows: list[Row], shape: BatchShape, sampled: list[int]
    ) -> SamplingBatch:
        indices, seq_lens, logprobs = shape.request_indices, shape.seq_lens, {}
        if len(sampled) < len(rows):
            rows = [rows[number] for number in sampled]
            indices = [indices[number] for number in sampled]
            seq_lens = [seq_lens[number] for number in sampled]
        if asked := self._logprobs:
            logprobs = {row: asked[index] for row, index in enumerate(indices) if index in asked}
        drafts = {number: row.tokens[0] for number, row in enumerate(rows) if row.is_draft}
        return SamplingBatch(indices, seq_lens, [row.uniform for row in rows], drafts, logprobs)

    def _logits_at(self, indices: Buffer, hidden: Buffer, batch: ForwardBatch) -> Buffer:
        if (adapter_slots := batch.adapter_slots) is not None:
            adapter_slots = self.device.gather(adapter_slots, indices)
        return self.model.logits(self.device.gather(hidden, indices), adapter_slots)

    def _copy_page(self, source: int, target: int) -> None:
        old, new = (slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in (source, target))
        self.kv_pool[:, new].copy_(self.kv_pool[:, old])
        if (outputs := self.model.outputs) is not None:  # an MTP layer reads these by KV slot
            outputs[new].copy_(outputs[old])


def _masks_by_row(inputs: StepInputs, masks: Mapping[int, list[bytes]]) -> dict[int, bytes]:
    by_row: dict[int, bytes] = {}
    for logits_row, number in enumerate(inputs.layout.sampled_rows):
        if not (row := inputs.rows[number]).is_draft:
            by_row.update(enumerate(masks.get(row.request_index, ()), logits_row))
    return by_row

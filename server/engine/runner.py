"""Runs a batch through the model. Under tensor parallelism every rank runs the same one.

A launch has two halves. The `stage` calls gather on the host what the step needs, and each returns
the device's part of its job. After the one upload those parts run, and none waits for the device.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from server.core.config import PAGE_SIZE
from server.core.device import Device
from server.core.forward_batch import ForwardBatch
from server.engine.batch import SCRATCH_PAGE, Row, RowResult, SchedulerOutput, StateSlots
from server.engine.core import Launched, Masks
from server.engine.inputs import RequestTable, stage_rows
from server.engine.network import Network
from server.engine.sampling.logprobs import Score, Scoring, stage_scores
from server.engine.sampling.penalties import Penalties
from server.engine.sampling.sampler import Mask, Sample, Sampler
from server.engine.transfer import ReadBack, Upload
from server.models.decoder import Decoder

if TYPE_CHECKING:
    from server.engine.adapters import AdapterCache
    from server.engine.speculation.runner import DraftRunner

_SCORE_ROWS = 128  # a whole chunk's logits would take gigabytes


def build_forward_batch(rows: list[Row], device: torch.device) -> ForwardBatch:
    """For rows that belong to no running request, and so bring all their pages."""
    rows = [replace(row, state=row.state or StateSlots()) for row in rows]
    upload, pages = Upload(), [row.new_pages for row in rows]
    width = max(map(len, pages))
    table = upload.ints([p for own in pages for p in own + [SCRATCH_PAGE] * (width - len(own))])
    make_batch = stage_rows(rows, pages, upload)
    upload.send(lambda words: words.to(device))
    return make_batch(table().view(-1, width))


def request_state_bytes(requests: int, context_length: int, vocab_size: int) -> int:
    """The device memory that a runner keeps for its running requests."""
    penalties = Penalties.nbytes(requests, context_length, vocab_size)
    return RequestTable.nbytes(requests, context_length) + penalties


class _Step:
    """The results of a launched step, which `fills` write once they have been read back."""

    def __init__(self, rows: int) -> None:
        self.upload, self.read_back = Upload(), ReadBack()
        self.results = [RowResult() for _ in range(rows)]
        self.fills: list[Callable[[], None]] = []

    def wait(self) -> list[RowResult]:
        self.read_back.wait()
        while self.fills:
            self.fills.pop(0)()
        return self.results


class ModelRunner(Network):
    def __init__(
        self,
        model: Decoder,
        kv_pool: Tensor,
        device: Device,
        *,
        requests: int,
        context_length: int,
        states: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`requests` may run at once."""
        super().__init__(model, kv_pool, states or {})
        self.adapters: AdapterCache | None = None
        self.draft: DraftRunner | None = None
        self.is_asynchronous = device.is_asynchronous
        self._device = device
        self.table = RequestTable(device, requests, context_length)
        self._scoring: dict[int, Scoring | None] = {}  # by request index
        self.sampler: Sampler | None = None  # rank 0 picks the tokens for all
        if device.group.rank == 0 and model.config.head == "tokens":
            self.sampler = Sampler(device, requests, context_length, model.config.vocab_size)

    @property
    def networks(self) -> list[Network]:
        return [self, self.draft] if self.draft else [self]

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The logits after every token, without a graph."""
        return self.model.logits(self.model(batch, self.caches), batch.adapter_slots)

    def launch(self, batch: SchedulerOutput, masks: Masks | None = None) -> Launched:
        """Only rank 0's results mean anything."""
        if batch.for_draft:
            assert self.draft is not None
            return self.draft.launch(batch)
        rows, step = batch.rows, _Step(len(batch.rows))
        writes = []
        for request in batch.new_requests:
            count, named = request.logprobs, request.token_ids_logprob
            self._scoring[request.index] = None if count is None else Scoring(count, named)
            if self.sampler and (write := self.sampler.stage_request(request, step.upload)):
                writes.append(write)
        drawn = [place for place, row in enumerate(rows) if row.uniform is not None]
        run_model = self._stage_model(batch, drawn, step)
        pick = self._stage_picks(rows, drawn, step) if drawn else None

        step.upload.send(self._device.upload)
        for write in writes:
            write()
        for source, target in batch.page_copies:
            self.pages[:, target] = self.pages[:, source]
            if (outputs := self.model.outputs) is not None:
                outputs = outputs.unflatten(0, (-1, PAGE_SIZE))
                outputs[target] = outputs[source]
        logits = run_model()
        if pick and logits is not None:
            pick(logits, self._mask([rows[place] for place in drawn], masks()) if masks else None)
        step.read_back.start(self._device.read_back)
        return step.wait

    def synchronize(self) -> None:
        """Waits for every step that has been launched."""
        self._device.synchronize()

    def _mask(self, rows: list[Row], masks: dict[int, list[bytes]]) -> Mask | None:
        by_place: dict[int, bytes] = {}
        for place, row in enumerate(rows):
            if not row.is_draft:
                by_place.update(enumerate(masks.get(row.index, ()), place))
        return self._device.masker(by_place) if by_place else None

    def _stage_model(
        self, batch: SchedulerOutput, drawn: list[int], step: _Step
    ) -> Callable[[], Tensor | None]:
        """The result gives the logits of the rows that draw a token."""
        rows, graphs = batch.rows, self.graphs
        inputs = self.table.stage(batch, step.upload)
        if self.adapters:
            inputs = self.adapters.stage(rows, inputs, step.upload)
        scored = [place for place, row in enumerate(rows) if row.targets]
        only_decodes = len(drawn) == len(rows) and len(rows[-1].tokens) == 1 and not scored
        if graphs and only_decodes and (size := graphs.size_for(len(rows))):
            return lambda: graphs.run(inputs(), size)
        starts = [0, *accumulate(len(row.tokens) for row in rows)]
        last_tokens = step.upload.ints([starts[place + 1] - 1 for place in drawn])
        targets = [step.upload.ints(rows[place].targets) for place in scored]
        scorings = [self._scoring[rows[place].index] or Scoring(0, ()) for place in scored]
        scorers = [stage_scores([each], step.upload, step.read_back) for each in scorings]
        pool = self._stage_pooling(rows, starts[1:], step) if any(r.pooled for r in rows) else None

        def run() -> Tensor | None:
            given = inputs()
            hidden, slots = self.model(given, self.caches), given.adapter_slots

            def logits(tokens: Tensor | slice) -> Tensor:
                return self.model.logits(hidden[tokens], None if slots is None else slots[tokens])

            if pool:
                pool(logits)
            for place, tokens, score in zip(scored, targets, scorers, strict=True):
                first = starts[place] + rows[place].score_from
                for part in tokens().split(_SCORE_ROWS):
                    own = logits(slice(first, first := first + len(part)))  # on every rank
                    self._score_prompt(own, part, score, step.results[place], step)
            return logits(last_tokens()) if drawn else None

        return run

    def _stage_pooling(
        self, rows: list[Row], ends: list[int], step: _Step
    ) -> Callable[[Callable[[Tensor], Tensor]], None]:
        """The result takes what gives the model's outputs for any tokens. Each rank has all."""
        places = [place for place, row in enumerate(rows) if row.pooled]
        counts = [rows[place].pooled for place in places]
        spans = [range(ends[place] - rows[place].pooled, ends[place]) for place in places]
        tokens = step.upload.ints([token for span in spans for token in span])

        def pool(outputs: Callable[[Tensor], Tensor]) -> None:
            sums = outputs(tokens())
            if max(counts) > 1:
                sums = torch.stack([part.sum(0) for part in sums.split_with_sizes(counts)])
            finite = step.read_back.add(sums.isfinite().all(1).int())
            values, size = step.read_back.add_bytes(sums), 4 * sums.shape[1]

            def fill() -> None:
                data = values()
                for index, (place, is_finite) in enumerate(zip(places, finite(), strict=True)):
                    step.results[place].finite = bool(is_finite)
                    step.results[place].pooled = data[index * size : (index + 1) * size]

            step.fills.append(fill)

        return pool

    def _score_prompt(
        self, logits: Tensor, targets: Tensor, score: Score, result: RowResult, step: _Step
    ) -> None:
        if self.sampler is None:
            return
        likeliest = step.read_back.add(self._device.argmax(logits))
        entries = score(logits.log_softmax(1), targets)

        def fill() -> None:
            result.finite &= min(likeliest()) >= 0
            result.scores = (result.scores or []) + entries()

        step.fills.append(fill)

    def _stage_picks(
        self, rows: list[Row], drawn: list[int], step: _Step
    ) -> Callable[[Tensor, Mask | None], object]:
        """The result takes the logits of the rows that draw a token."""
        rows = [rows[place] for place in drawn]
        sample = self._stage_sampler(rows, [step.results[place] for place in drawn], step)
        if not self.is_asynchronous:
            return sample  # the next batch will bring the tokens
        indices = step.upload.ints([row.index for row in rows])
        # The other ranks give zeros, so the sum hands them rank 0's tokens.
        share = self._device.group.all_reduce
        return lambda logits, mask: self.table.keep_tokens(indices(), share(sample(logits, mask)))

    def _stage_sampler(self, rows: list[Row], results: list[RowResult], step: _Step) -> Sample:
        if self.sampler is None:
            return lambda logits, _: logits.new_zeros(len(rows), dtype=torch.int32)
        sample = self.sampler.stage(rows, step.upload)
        scorings = [self._scoring[row.index] for row in rows]
        wanted = {place: each for place, each in enumerate(scorings) if each is not None}
        score = stage_scores([*wanted.values()], step.upload, step.read_back) if wanted else None
        places = step.upload.ints(list(wanted)) if wanted else None

        def run(logits: Tensor, mask: Mask | None) -> Tensor:
            # Before the sampler edits the logits.
            logprobs = logits.index_select(0, places()).log_softmax(1) if places else None
            tokens = sample(logits, mask)
            picked, entries = step.read_back.add(tokens), None
            if score and places and logprobs is not None:
                entries = score(logprobs, tokens[places()])

            def fill() -> None:
                for result, token in zip(results, picked(), strict=True):
                    result.token = token
                    if token < 0:
                        result.finite = False
                for place, entry in zip(wanted, entries() if entries else (), strict=True):
                    results[place].logprobs = entry

            step.fills.append(fill)
            return tokens

        return run

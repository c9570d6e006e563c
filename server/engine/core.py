"""Drives one engine step. Rank 0's `Stepper` calls `EngineCore.step` while there is work.

1. `Scheduler.schedule` makes a batch with a `Row` for each sequence: one token or a prefill chunk.
2. `Executor.launch` broadcasts the batch, and every rank's `ModelRunner` starts the model on it.
3. `Executor.sample` samples on rank 0, and starts to copy the tokens to the host.
4. `Scheduler.finish` appends the tokens, frees the sequences that end, and returns the outputs.

With `run_ahead` (overlap scheduling, on a GPU), a call does 1 to 3 for a new batch and 4 for the
previous one. The new batch then takes its input tokens from the device: see `IN_FLIGHT`.
"""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

from server.core.protocol import EngineStats, Output
from server.engine.batch import EncodeSlice, RowResult, SchedulerOutput
from server.engine.masks import MaskClient
from server.engine.outputs import StepOutputs
from server.engine.runner import ForwardOutputs
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence


class Executor(Protocol):
    """Runs batches on every rank. `Stepper` implements it by calling each rank's `ModelRunner`."""

    def launch(self, batch: SchedulerOutput) -> ForwardOutputs: ...

    def sample(self, outputs: ForwardOutputs, masks: Mapping[int, list[bytes]]) -> StepOutputs: ...

    def launch_draft(self, batch: SchedulerOutput) -> StepOutputs: ...

    def start_requests(self, batch: SchedulerOutput) -> None:
        """Register the new requests of a batch that has no rows."""

    def encode(self, work: EncodeSlice) -> bool:
        """Run one slice of an image's encoding. Return True if it was the last."""


class EngineCore:
    """With `run_ahead`, one step stays in flight between calls. Without it, none does."""

    def __init__(self, scheduler: Scheduler, executor: Executor, *, run_ahead: bool) -> None:
        self.scheduler = scheduler
        self._executor, self._run_ahead = executor, run_ahead
        self._in_flight: deque[StepOutputs] = deque()
        self._mask_client = MaskClient()

    def stats(self) -> EngineStats:
        return self.scheduler.stats()

    def flush(self) -> None:
        """Drop every cached prefix."""
        self.scheduler.flush()

    def step(self) -> list[Output] | None:
        """Launch the next step and finish the oldest. Return None if nothing has advanced."""
        is_encoding = self._encode_slice()
        batch = self.scheduler.schedule(is_encoding=is_encoding)
        if batch is None or not batch.rows:
            if batch is not None:
                self._executor.start_requests(batch)
            outputs = self.finish()
            return [] if outputs is None and is_encoding else outputs
        if constrained := self.scheduler.constrained_sequences():
            return self._step_with_masks(batch, constrained)
        forward_outputs = self._launch(batch)
        self._in_flight.append(self._executor.sample(forward_outputs, {}))
        if self._run_ahead and len(self._in_flight) == 1:
            return None
        return self.finish()

    def finish(self) -> list[Output] | None:
        """Wait for the oldest step in flight, if there is one, and return its outputs."""
        return self.scheduler.finish(self._wait()) if self._in_flight else None

    def _encode_slice(self) -> bool:
        images = self.scheduler.images
        if images is None or (work := images.next_slice(self.scheduler.running)) is None:
            return False
        if self._executor.encode(work):
            images.finish_image()
        return True

    def _step_with_masks(self, batch: SchedulerOutput, constrained: list[Sequence]) -> list[Output]:
        """Run a step in which the masks are computed while the model runs.

        A mask depends on the last token, but only the sampler needs it. So the model is still
        launched ahead, and the previous step is finished between the model and the sampler.
        """
        if self._in_flight:
            forward_outputs = self._launch(batch)
            outputs = self.finish() or []
            self._request_masks(constrained)
        else:
            self._request_masks(constrained)
            forward_outputs, outputs = self._launch(batch), []
        masks_by_id, failures = self._mask_client.collect()
        for failure in failures:
            self.scheduler.remove(failure.id)
        masks = {}
        for sequence in constrained:
            grammar_masks = masks_by_id.get(sequence.request.id, [])
            if sequence_masks := sequence.apply_thinking_budget(grammar_masks):
                masks[sequence.request_index] = sequence_masks
                del sequence.draft[len(sequence_masks) - 1 :]  # the grammar rejects the rest
        self._in_flight.append(self._executor.sample(forward_outputs, masks))
        outputs += failures
        return outputs if self._run_ahead else outputs + (self.finish() or [])

    def _request_masks(self, constrained: list[Sequence]) -> None:
        running = filter(self.scheduler.is_running, constrained)
        with_grammars = [sequence for sequence in running if sequence.request.grammar]
        self._mask_client.request(with_grammars, self.scheduler.take_finished_constrained())

    def _launch(self, batch: SchedulerOutput) -> ForwardOutputs:
        return self._executor.launch(batch)

    def _wait(self) -> list[RowResult]:
        return self._in_flight.popleft().wait()

"""The sequences of one call to `Frontend.generate`, and the wait for their events."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from server.frontend import limits
from server.frontend.admission import AdmissionControl
from server.frontend.errors import InvalidRequestError
from server.frontend.events import Event
from server.frontend.inputs import tokenize_requests
from server.frontend.lifecycle import ServedModel
from server.frontend.metrics import RequestMetrics
from server.frontend.offload import Pacer, Workers
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState


class Generation:
    """Read it with either `stream` or `result`. If one sequence fails, both raise its error."""

    model: ServedModel  # from `submit` on

    def __init__(
        self,
        requests: Sequence[GenerationRequest],
        rid: str | None,
        admission: AdmissionControl,
        metrics: RequestMetrics,
    ) -> None:
        """Takes a place for each sequence. `close` gives back those that are left."""
        self.sequences: list[SequenceState] = []
        self._requests = requests
        self._rid = rid
        self._admission = admission
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._early_aborts: dict[str | None, str] | None = {}  # None once all are submitted
        self._text_bytes = 0
        self._error: Exception | None = None
        self._updated: dict[int, SequenceState] = {}  # by index, in the order of their news
        self._streaming = False
        self._wake = asyncio.Event()
        self._unfinished = sum(request.params.n for request in requests)
        admission.admit(self._unfinished)

    async def submit(self, model: ServedModel, workers: Workers) -> None:
        """Nothing reaches the engine unless every request is valid."""
        self.model = model
        batch = await tokenize_requests(self._requests, model, workers)
        pacer = Pacer()
        for tokenized in batch:
            prompt = tokenized.prompt.tolist()
            for sample_index in range(tokenized.request.params.n):
                sequence = SequenceState(
                    tokenized,
                    model,
                    self._metrics,
                    index=len(self.sequences),
                    sample_index=sample_index,
                    arrived_at=self._arrived_at,
                    on_update=self._on_update,
                )
                self.sequences.append(sequence)
                sequence.submit(prompt)
                await pacer.pause()
        early_aborts, self._early_aborts = self._early_aborts, None
        for rid, message in (early_aborts or {}).items():
            self.abort(rid, message)

    async def stream(self) -> AsyncIterator[tuple[SequenceState, list[Event]]]:
        """Events as they happen. Deltas that come while the reader is away are merged."""
        self._streaming = True
        while self._unfinished or self._updated or self._error:
            if self._updated:
                sequence = self._updated.pop(next(iter(self._updated)))
                yield sequence, sequence.take_events()
            elif self._error is not None:
                raise self._error
            else:
                self._wake.clear()
                await self._wake.wait()

    async def result(self) -> list[SequenceState]:
        """Every sequence, in order, once all have finished. Each still has all its events."""
        while self._unfinished and self._error is None:
            await self._wake.wait()
            self._wake.clear()
        if self._error is not None:
            raise self._error
        return list(self.sequences)

    def abort(self, rid: str | None, message: str) -> None:
        """End the sequences that `rid` names. None names them all."""
        if self._early_aborts is not None:
            self._early_aborts[rid] = message
        for sequence in self.sequences:
            if rid in (None, self._rid, sequence.request.rid, sequence.id):
                sequence.abort(message)

    def close(self) -> None:
        for sequence in self.sequences:
            sequence.abort("The request has ended.")
        self._admission.release(self._unfinished)  # those that were never submitted
        # Sequences refer back to this object. Break the cycle, so that they are freed at once.
        self.sequences.clear()
        self._updated.clear()

    def _on_update(self, sequence: SequenceState) -> None:
        if sequence.done:
            self._unfinished -= 1
            self._admission.release(1)
        self._text_bytes += sequence.new_text_bytes
        if self._text_bytes > limits.OUTPUT_BYTES:  # Only now is the tokens' length known.
            message = f"The output has passed the limit of {limits.OUTPUT_BYTES:,} bytes of text."
            self._error = self._error or InvalidRequestError(None, message)
        elif sequence.error is not None:
            self._error = self._error or sequence.error
        elif self._error is None:
            self._updated[sequence.index] = sequence
        if self._streaming or self._error or not self._unfinished:
            self._wake.set()

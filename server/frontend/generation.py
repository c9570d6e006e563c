"""Admits the sequences of one `Frontend.generate` call, and delivers their events to the route."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from server.errors import UnavailableError
from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.events import SequenceEvent
from server.frontend.inputs import tokenize_requests
from server.frontend.lifecycle import ServedModel
from server.frontend.metrics import RequestMetrics
from server.frontend.offload import TimeSlicer
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState
from server.frontend.tokenization import AsyncTokenizer


class AdmissionControl:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.sequences = 0  # admitted and unfinished, whether they are waiting or running

    def admit(self, sequences: int) -> None:
        if sequences > self.capacity:  # A retry cannot succeed, so this is not a 503.
            raise InvalidRequestError(
                None,
                f"The request has {sequences} sequences, and this server holds at most "
                f"{self.capacity}. Split it, or raise --max-queued-requests.",
            )
        if self.sequences + sequences > self.capacity:
            raise UnavailableError("The request queue is full.")
        self.sequences += sequences

    def release(self, sequences: int) -> None:
        self.sequences -= sequences


class RidRegistry:
    """The ids of all models' unfinished requests. Each is unique, so an abort ends one request."""

    def __init__(self) -> None:
        self._in_use: set[str] = set()

    @contextmanager
    def hold(self, rids: set[str]) -> Iterator[None]:
        if taken := rids & self._in_use:
            raise InvalidRequestError("rid", f"Another request is using this rid: {min(taken)!r}.")
        self._in_use |= rids
        try:
            yield
        finally:
            self._in_use -= rids


class PoolingJob(Protocol):
    async def prepare(
        self, requests: Sequence[GenerationRequest], model: ServedModel, tokenizer: AsyncTokenizer
    ) -> list[GenerationRequest]:
        """Rewrite each request with the prompt and the pooling that `model` calls for."""


class Generation:
    """A batch of sequences. Read it with either `stream` or `result`.

    Invariants:
    - `_unfinished` is the number of sequences that this batch holds in `AdmissionControl`.
    - After one sequence fails, `stream` and `result` raise the first error.
    """

    def __init__(
        self,
        requests: Sequence[GenerationRequest],
        rid: str | None,
        admission: AdmissionControl,
        metrics: RequestMetrics,
    ) -> None:
        self.sequences: list[SequenceState] = []
        self._requests = requests
        self._rid = rid
        self._admission = admission
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._tokenizer: AsyncTokenizer | None = None
        self._is_submitted = False
        self._early_aborts: dict[str | None, str] = {}  # messages by rid, to replay after `submit`
        self._text_bytes = 0
        self._error: Exception | None = None
        self._updated: dict[int, SequenceState] = {}  # those with unread events, oldest first
        self._streaming = False
        self._wake = asyncio.Event()
        self._unfinished = sum(request.params.n for request in requests)
        admission.admit(self._unfinished)
        # Every id that `abort` responds to.
        self.rids = {request.rid for request in requests} | ({rid} if rid else set())
        for request in requests:
            self.rids.update(map(request.sample_id, range(request.params.n)))

    async def submit(
        self, model: ServedModel, tokenizer: AsyncTokenizer, job: PoolingJob | None
    ) -> None:
        """Bind the batch to `model` and submit it, but only if every request is valid."""
        self._tokenizer = tokenizer
        requests = await job.prepare(self._requests, model, tokenizer) if job else self._requests
        batch, slicer = await tokenize_requests(requests, model, tokenizer), TimeSlicer()
        for tokenized in batch:
            prompt = tokenized.prompt.tolist()
            for sample_index in range(tokenized.request.params.n):
                sequence = SequenceState(
                    tokenized,
                    self._metrics,
                    index=len(self.sequences),
                    sample_index=sample_index,
                    arrived_at=self._arrived_at,
                    on_update=self._on_update,
                )
                self.sequences.append(sequence)
                sequence.submit(prompt)
                await slicer.yield_if_due()
            tokenized.images = ()  # The engine has the pixels now.
        self._is_submitted = True
        for rid, message in self._early_aborts.items():
            self.abort(rid, message)

    async def stream(self) -> AsyncIterator[tuple[SequenceState, list[SequenceEvent]]]:
        """Yield events as they happen. Deltas that arrive while the reader is busy are merged."""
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
        """Wait for all sequences to finish, and return them in order with their events unread."""
        while self._unfinished and self._error is None:
            await self._wake.wait()
            self._wake.clear()
        if self._error is not None:
            raise self._error
        return list(self.sequences)

    def abort(self, rid: str | None, message: str) -> None:
        if rid is not None and rid not in self.rids:
            return
        if not self._is_submitted:
            self._early_aborts[rid] = message
        for sequence in self.sequences:
            if rid in (None, self._rid, sequence.request.rid, sequence.id):
                sequence.abort(message)

    def close(self) -> None:
        for sequence in self.sequences:
            sequence.abort("The request has ended.")
        self._admission.release(self._unfinished)  # Only unsubmitted sequences are left.
        if self._tokenizer is not None:
            self._tokenizer.release_images()
        # Each sequence refers back to this object. Break the cycle to free them without the GC.
        self.sequences.clear()
        self._updated.clear()

    def _on_update(self, sequence: SequenceState) -> None:
        if sequence.done:
            self._unfinished -= 1
            self._admission.release(1)
        self._text_bytes += sequence.new_text_bytes
        if self._text_bytes > limits.OUTPUT_BYTES:  # It cannot be checked before generation.
            message = f"The output has passed the limit of {limits.OUTPUT_BYTES:,} bytes of text."
            self._error = self._error or InvalidRequestError(None, message)
        elif sequence.error is not None:
            self._error = self._error or sequence.error
        elif self._error is None:
            self._updated[sequence.index] = sequence
        if self._streaming or self._error or not self._unfinished:
            self._wake.set()

"""The life of a generation request: admit, wait for the model, submit, follow, and free."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from server.http.errors import ApiError
from server.http.orders import Order, Prepared, prepare
from server.http.sample import Sample
from server.http.traffic import Traffic
from server.lifecycle import Lifecycle, ServedModel


class Job:
    """The samples of one request. If one fails, the request fails."""

    def __init__(self, rid: str | None, traffic: Traffic, *, stream: bool) -> None:
        self.samples: list[Sample] = []
        self._rid = rid
        self._traffic = traffic
        self._stream = stream
        self._arrived_at = time.monotonic()
        self._early_aborts: set[str | None] = set()
        self._unfinished = 0
        self._error: ApiError | None = None
        self._changed: dict[int, Sample] = {}
        self._wake = asyncio.Event()

    def submit(self, prepared: Sequence[Prepared], model: ServedModel) -> None:
        for each in prepared:
            for draw in range(each.order.params.n):
                sample = Sample(
                    each,
                    model,
                    self._traffic,
                    index=len(self.samples),
                    draw=draw,
                    arrived_at=self._arrived_at,
                    on_change=self._note,
                )
                self.samples.append(sample)
                self._unfinished += 1
        for rid in self._early_aborts:
            self.abort(rid)

    def abort(self, rid: str | None) -> None:
        """End the samples that go by `rid`, or all of them."""
        if not self.samples:
            self._early_aborts.add(rid)
        for sample in self.samples:
            if rid in (None, self._rid, sample.order.rid, sample.id):
                sample.abort("Aborted by /abort_request.")

    async def finished(self) -> None:
        while self._unfinished and self._error is None:
            await self._wake.wait()
            self._wake.clear()
        if self._error is not None:
            raise self._error

    async def changes(self) -> AsyncIterator[Sample]:
        """Each sample with something new. Steps that pass while the reader is away are merged."""
        while self._unfinished or self._changed or self._error:
            if self._changed:
                yield self._changed.pop(next(iter(self._changed)))
            elif self._error is not None:
                raise self._error
            else:
                self._wake.clear()
                await self._wake.wait()

    def _note(self, sample: Sample) -> None:
        self._unfinished -= sample.done
        if sample.error is not None:
            self._error = self._error or sample.error
        elif self._error is None:
            self._changed[sample.index] = sample
        if self._stream or self._error or not self._unfinished:
            self._wake.set()


class Jobs:
    """Every generation request in flight."""

    def __init__(self, lifecycle: Lifecycle, traffic: Traffic) -> None:
        self._lifecycle = lifecycle
        self._traffic = traffic
        self._jobs: set[Job] = set()

    @asynccontextmanager
    async def run(
        self, orders: Sequence[Order], rid: str | None, *, stream: bool
    ) -> AsyncIterator[tuple[Job, ServedModel]]:
        """However the block ends, a cancellation included, nothing is left in the engine."""
        sequences = sum(order.params.n for order in orders)
        self._traffic.admit(sequences)
        job = Job(rid, self._traffic, stream=stream)
        self._jobs.add(job)
        try:
            model = await self._lifecycle.model()
            job.submit(await prepare(orders, model), model)
            yield job, model
        finally:
            self._jobs.remove(job)
            self._traffic.release(sequences - len(job.samples))  # A sample releases its own place.
            for sample in job.samples:
                sample.abort("The request has ended.")
            job.samples.clear()  # They refer back to the job; free them without the collector.

    def abort(self, rid: str | None) -> None:
        for job in self._jobs:
            job.abort(rid)

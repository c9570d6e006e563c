"""The entry point to one model, which every protocol's routes call on the event loop."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace

from server.core.protocol import Output, Sampling
from server.errors import UnavailableError
from server.frontend.errors import InvalidRequestError
from server.frontend.generation import AdmissionControl, Generation, PoolingJob, RidRegistry
from server.frontend.lifecycle import ModelLifecycle, ServedModel
from server.frontend.metrics import RequestMetrics
from server.frontend.offload import TextThreads
from server.frontend.request import GenerationRequest
from server.frontend.tokenization import AsyncTokenizer, ImageSupport

_RECENT_TOKEN_S = 1
_HEALTH_TIMEOUT_S = 20


class Frontend:
    """Binds each request to one model snapshot.

    Invariant: a request is plain data until `generate` enters `lifecycle.use()`. All that depends
    on the model is then derived from the snapshot that `use()` returned, so a reload or an update
    can never mix two versions in one reply. Routes see that snapshot as `SequenceState.model`.
    """

    def __init__(
        self,
        lifecycle: ModelLifecycle,
        max_sequences: int,
        threads: TextThreads,
        rids: RidRegistry,
        images: ImageSupport,
    ) -> None:
        self.admission = AdmissionControl(max_sequences)
        self.metrics = RequestMetrics()
        self.lifecycle = lifecycle
        self._threads = threads
        self._rids = rids
        self._images = images
        self._generations: set[Generation] = set()
        self._adapter = self._name_in_replies = ""

    def with_adapter(self, adapter: str, name_in_replies: str) -> "Frontend":
        """Return a view whose requests use `adapter`, and that shares this queue and metrics."""
        view = copy.copy(self)
        view._adapter, view._name_in_replies = adapter, name_in_replies
        return view

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[GenerationRequest],
        rid: str | None = None,
        job: PoolingJob | None = None,
    ) -> AsyncIterator[Generation]:
        """Admit the requests, wait for the model, and submit them. `rid` names the whole batch.

        Leaving the block, even by cancellation, aborts every unfinished sequence.
        """
        with self._hold_adapters(requests) as adapted:
            generation = Generation(adapted, rid, self.admission, self.metrics)
            self._generations.add(generation)
            try:
                with self._rids.hold(generation.rids):
                    await self._submit(generation, job)
                    yield generation
            finally:
                self._generations.remove(generation)
                generation.close()

    def abort(self, rid: str | None, message: str) -> None:
        """Abort the sequences that `rid` names, or all sequences if it is None."""
        for generation in self._generations:
            generation.abort(rid, message)

    def count_unfinished_tokens(self) -> int:
        """Count the prompt and output tokens of the sequences that are running or queued."""
        return sum(
            len(sequence.prompt) + sequence.completion_tokens
            for generation in self._generations
            for sequence in generation.sequences
            if not sequence.done
        )

    async def model_info(self) -> Mapping[str, object]:
        return (await self._latest_model()).info

    async def tokenizer(self) -> AsyncTokenizer:
        """Return the tokenizer for a request that only tokenizes, and so needs no weights."""
        return AsyncTokenizer(await self._latest_model(), self._threads, self._images)

    async def check_health(self, model: ServedModel) -> None:
        """Raise `UnavailableError` unless the engine can produce a token or an embedding."""
        engine = model.engine
        # A recent token proves that a busy engine works, and a probe would wait in its queue.
        if engine.busy and time.monotonic() - self.metrics.last_token_at <= _RECENT_TOKEN_S:
            return
        outputs: asyncio.Queue[Output] = asyncio.Queue()
        self.admission.admit(1)
        sampling = Sampling(max_new_tokens=int(model.generates), temperature=0)
        sequence_id = engine.submit(
            [0], sampling, outputs.put_nowait, pooling=None if model.generates else "lasttoken"
        )
        try:
            output = await asyncio.wait_for(outputs.get(), _HEALTH_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"No token came within {_HEALTH_TIMEOUT_S} s.") from None
        finally:
            engine.abort(sequence_id)
            self.admission.release(1)
        if output.token is None and not output.pooled:
            raise UnavailableError(output.message)

    async def _submit(self, generation: Generation, job: PoolingJob | None) -> None:
        async with self.lifecycle.use() as model:
            named = replace(model, name=self._name_in_replies) if self._adapter else model
            tokenizer = AsyncTokenizer(model, self._threads, self._images)
            await generation.submit(named, tokenizer, job)

    def _hold_adapters(
        self, requests: Sequence[GenerationRequest]
    ) -> AbstractContextManager[Sequence[GenerationRequest]]:
        if (adapters := self.lifecycle.adapters) is not None:
            return adapters.use(requests, self._adapter)
        if any(request.adapter for request in requests):
            message = "this server has no adapters. Start it with --lora-paths or --enable-lora."
            raise InvalidRequestError("lora_path", f"lora_path: {message}")
        return nullcontext(requests)

    async def _latest_model(self) -> ServedModel:
        """Return the last verified snapshot, even during sleep. Wait for a load if none exists."""
        return self.lifecycle.current_model or await self.lifecycle.model()

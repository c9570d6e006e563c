"""The way in to one model, for every protocol. All of it runs on one event loop."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace

from server.core.protocol import Output, Sampling
from server.errors import UnavailableError
from server.frontend.admission import AdmissionControl
from server.frontend.errors import InvalidRequestError
from server.frontend.generation import Generation
from server.frontend.lifecycle import ModelLifecycle, ServedModel
from server.frontend.metrics import RequestMetrics
from server.frontend.offload import Workers
from server.frontend.request import Chat, GenerationRequest
from server.frontend.text.errors import TextError
from server.frontend.tokenization import Tokenization, check_token_ids

_RECENT_TOKEN_S = 1
_HEALTH_TIMEOUT_S = 20


class Frontend:
    def __init__(self, lifecycle: ModelLifecycle, max_sequences: int, workers: Workers) -> None:
        self.admission = AdmissionControl(max_sequences)
        self.metrics = RequestMetrics()
        self.lifecycle = lifecycle
        self._workers = workers
        self._generations: set[Generation] = set()
        self._adapter = self._name_in_replies = ""

    def with_adapter(self, adapter: str, name_in_replies: str) -> "Frontend":
        """A view whose requests use that adapter. It has this one's queue and metrics."""
        view = copy.copy(self)
        view._adapter, view._name_in_replies = adapter, name_in_replies
        return view

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[GenerationRequest], rid: str | None = None
    ) -> AsyncIterator[Generation]:
        """Admit the requests, wait for the model, and submit them. `rid` names the whole batch.

        However the block ends, even by cancellation, nothing is left in the engine.
        """
        with self._hold_adapters(requests) as adapted:
            generation = Generation(adapted, rid, self.admission, self.metrics)
            self._generations.add(generation)
            try:
                async with self.lifecycle.use() as model:
                    await generation.submit(self._named(model), self._workers)
                yield generation
            finally:
                self._generations.remove(generation)
                generation.close()

    def abort(self, rid: str | None, message: str) -> None:
        """End the sequences that `rid` names. None names them all."""
        for generation in self._generations:
            generation.abort(rid, message)

    async def known_model(self) -> ServedModel:
        """The model, for uses that need no weights. It is there during sleep too."""
        return self._named(self.lifecycle.current_model or await self.lifecycle.model())

    async def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenization = Tokenization(await self._model_with_tokenizer("prompt"), self._workers)
        try:
            return await tokenization.encode_text(text, add_special_tokens=add_special_tokens)
        except TextError as error:
            raise InvalidRequestError("prompt", str(error)) from None

    async def tokenize_chat(self, chat: Chat) -> list[int]:
        """The prompt that `generate` would make of the chat. It need not fit the context."""
        tokenization = Tokenization(await self._model_with_tokenizer("messages"), self._workers)
        try:
            rendered = await tokenization.render(chat)
            return await tokenization.encode_text(rendered, add_special_tokens=False)
        except TextError as error:
            raise InvalidRequestError("messages", str(error)) from None

    async def detokenize(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        model = await self._model_with_tokenizer("tokens")
        check_token_ids("tokens", tokens, model.vocab_size)
        tokenization = Tokenization(model, self._workers)
        try:
            return await tokenization.decode(tokens, skip_special_tokens=skip_special_tokens)
        except TextError as error:
            raise InvalidRequestError("tokens", str(error)) from None

    async def check_health(self, model: ServedModel) -> None:
        """Raises `UnavailableError` unless the engine can make a token, or a vector."""
        engine = model.engine
        # A busy engine's recent token is proof enough, and ours would wait behind the queue.
        if engine.busy and time.monotonic() - self.metrics.last_token_at <= _RECENT_TOKEN_S:
            return
        outputs: asyncio.Queue[Output] = asyncio.Queue()
        self.admission.admit(1)
        sampling = Sampling(max_new_tokens=int(model.generates), temperature=0)
        sequence = engine.submit(
            [0], sampling, outputs.put_nowait, pooling=None if model.generates else "lasttoken"
        )
        try:
            output = await asyncio.wait_for(outputs.get(), _HEALTH_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"No token came within {_HEALTH_TIMEOUT_S} s.") from None
        finally:
            engine.abort(sequence)
            self.admission.release(1)
        if output.token is None and not output.pooled:
            raise UnavailableError(output.message)

    def _hold_adapters(
        self, requests: Sequence[GenerationRequest]
    ) -> AbstractContextManager[Sequence[GenerationRequest]]:
        if (adapters := self.lifecycle.adapters) is not None:
            return adapters.use(requests, self._adapter)
        if any(request.adapter for request in requests):
            remedy = "Start it with --lora-paths or --enable-lora."
            raise InvalidRequestError(
                "lora_path", f"lora_path: this server has no adapters. {remedy}"
            )
        return nullcontext(requests)

    def _named(self, model: ServedModel) -> ServedModel:
        return replace(model, name=self._name_in_replies) if self._adapter else model

    async def _model_with_tokenizer(self, param: str) -> ServedModel:
        model = await self.known_model()
        if not model.tokenizer.has_vocabulary:
            raise InvalidRequestError(param, "This server has no tokenizer.")
        return model

"""What OpenAI's two completion APIs share."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, Literal, TypeVar

from msgspec import Struct
from pydantic import Field

from server.http.errors import BadRequestError
from server.http.orders import Chat, Order
from server.http.sample import Aborted, ReachedLength, Sample, Stopped
from server.http.schemas import Body, Count, Rid, SamplingFields, Seed, Unsupported
from server.lifecycle import ServedModel

_Choice = TypeVar("_Choice")

FinishReason = Literal["stop", "length", "abort"]
_FINISH_REASONS: dict[type, FinishReason] = {
    Stopped: "stop",
    ReachedLength: "length",
    Aborted: "abort",
}


class StreamOptions(Body):
    include_usage: bool = False

    unsupported: ClassVar[Unsupported] = {
        "continuous_usage_stats": (False,),
        "include_obfuscation": (False,),
    }


class OpenAIRequest(SamplingFields):
    """A sampling key that is left out takes its value from generation_config.json, if there."""

    model: str | None = Field(default=None, description="Any name means the one model served.")
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    seed: Seed | None = None
    min_tokens: Count = 0
    rid: Rid | None = Field(default=None, description="The reply's id, for /abort_request.")
    user: str | None = Field(default=None, description="The caller's own label; not kept.")

    unsupported: ClassVar[Unsupported] = {"response_format": ({"type": "text"},), "best_of": (1,)}

    def reply_id(self, prefix: str) -> str:
        return self.rid or f"{prefix}-{os.urandom(16).hex()}"

    def order(
        self,
        rid: str,
        prompt: str | list[int] | Chat,
        *,
        max_tokens: int | None,
        logprobs: int | None,
        score_prompt: bool = False,
    ) -> Order:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise BadRequestError("min_tokens", "min_tokens must be at most max_tokens.")
        return Order(
            rid=rid,
            prompt=prompt,
            prompt_param="messages" if isinstance(prompt, Chat) else "prompt",
            params=self,
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            seed=self.seed,
            use_model_defaults=True,
            logprobs=logprobs,
            prompt_logprobs_from=0 if score_prompt else None,
        )


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(Struct, Generic[_Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[_Choice]
    usage: Usage | None


def finish_reason(sample: Sample) -> FinishReason | None:
    return _FINISH_REASONS.get(type(sample.finish))


class OpenAIFormat(ABC):
    """The envelope and the usage; an API adds its choices."""

    reply_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, request: OpenAIRequest, rid: str, model: ServedModel) -> None:
        self.tokenizer = model.tokenizer
        self._include_usage = request.stream_options.include_usage
        self._id = rid
        self._model_name = model.name
        self._created = int(time.time())

    @abstractmethod
    def choice(self, sample: Sample) -> object:
        """For a whole reply."""

    @abstractmethod
    def streamed_choices(self, sample: Sample) -> Iterable[object]:
        """One for each event that the sample's news is worth."""

    def reply(self, samples: Sequence[Sample]) -> object:
        return self._wrap(self.reply_object, [*map(self.choice, samples)], _usage(samples))

    def events(self, sample: Sample) -> Iterable[object]:
        return [self._wrap(self.event_object, [each]) for each in self.streamed_choices(sample)]

    def last_events(self, samples: Sequence[Sample]) -> Iterable[object]:
        return [self._wrap(self.event_object, [], _usage(samples))] if self._include_usage else []

    def _wrap(self, kind: str, choices: list[object], usage: Usage | None = None) -> object:
        return Envelope(self._id, kind, self._created, self._model_name, choices, usage)


def _usage(samples: Sequence[Sample]) -> Usage:
    prompts = [sample for sample in samples if sample.draw == 0]  # A prompt counts once for all n.
    prompt_tokens = sum(len(sample.prompt) for sample in prompts)
    completion_tokens = sum(sample.completion_tokens for sample in samples)
    cached = PromptTokensDetails(sum(sample.cached_tokens for sample in prompts))
    return Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, cached)

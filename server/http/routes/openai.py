"""What OpenAI's two completion APIs share."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs
from pydantic import BaseModel, Field, model_validator

from server.frontend.errors import InvalidRequestError
from server.frontend.events import Aborted, Event, Finished, ReachedLength, Started, Stopped
from server.frontend.grammar.constraint import Constraint, json_object, json_schema
from server.frontend.lifecycle import ServedModel
from server.frontend.request import Chat, GenerationRequest, SamplingParams
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy, one_at_a_time
from server.http.bodies.schemas import (
    AdapterName,
    Body,
    CacheSalt,
    Count,
    LaxBool,
    ModelName,
    Priority,
    Rid,
    SamplingFields,
    Seed,
    Unsupported,
    cache_namespace,
    only_constraint,
    refusal,
)

_Choice = TypeVar("_Choice")

TokenIdsOrUnset = list[int] | UnsetType
FinishReason = Literal["stop", "tool_calls", "length", "abort"]
_FINISH_REASONS: dict[type, FinishReason] = {
    Stopped: "stop",
    ReachedLength: "length",
    Aborted: "abort",
}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: LaxBool = Field(
        default=False, description="Each chunk has its choice's usage so far."
    )

    ignores_unknown_keys = True


class _SchemaHolder(BaseModel):
    # `schema` is a method of pydantic's, so no field can have that name.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class NamedSchema(_SchemaHolder):
    @model_validator(mode="before")
    @classmethod
    def _not_the_schema_itself(cls, data: Any) -> Any:
        keywords = {"type", "properties", "$ref", "anyOf", "enum"}
        if isinstance(data, dict) and data.get("schema") is None and keywords & data.keys():
            raise refusal("schema", "Put the schema under this key")
        return data


class ResponseFormat(_SchemaHolder):
    """With `json_object`, llama.cpp's clients put a `schema` here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        holder = self.json_schema if self.json_schema and self.type == "json_schema" else self
        if holder.schema_ is None:
            return json_object("response_format")
        return json_schema(holder.schema_, "response_format")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise refusal("json_schema", "Field required")
        return self


class OpenAIRequest(SamplingFields):
    """A sampling key that is left out takes its value from generation_config.json, if there."""

    model: ModelName = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    seed: Seed | None = None
    min_tokens: Count = 0
    rid: Rid | None = Field(default=None, description="The reply's id, for /abort_request.")
    cache_salt: CacheSalt = Field(default="", description="Keeps cached prefixes apart.")
    extra_key: CacheSalt = Field(default="", description="Likewise.")
    priority: Priority = 0
    lora_path: AdapterName = ""
    response_format: ResponseFormat | None = None
    return_token_ids: bool = Field(default=False, description="Add the prompt's and the output's.")
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        default=None, description="Keep only this many, from the end; -1 keeps as many as fit."
    )

    # Clients add keys of their own. Only those that would change the answer are refused.
    ignores_unknown_keys = True
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structured_outputs", "structural_tag", "grammar"), ("", {})),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "prompt_embeds"), ()),
        **dict.fromkeys(("bad_words", "stop_regex", "logits_processors"), ([],)),
        **dict.fromkeys(("custom_logit_processor", "session_params"), ("", {})),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("return_hidden_states", "return_tokens_as_token_ids"), (False,)),
        **dict.fromkeys(("best_of", "typical_p"), (1,)),
    }

    def generation_request(
        self,
        rid: str,
        prompt: str | list[int] | Chat,
        prompt_param: str,
        params: SamplingParams,
        **fields: Any,
    ) -> GenerationRequest:
        return GenerationRequest(
            rid=rid,
            prompt=prompt,
            prompt_param=prompt_param,
            params=params,
            keep_last_tokens=self.truncate_prompt_tokens,
            cache_salt=cache_namespace(self.cache_salt, self.extra_key),
            priority=self.priority,
            adapter=self.lora_path,
            **fields,
        )

    def reply_id(self, prefix: str) -> str:
        return self.rid or f"{prefix}-{os.urandom(16).hex()}"

    def sampling_params(
        self, max_tokens: int | None, own_format: Constraint | None = None
    ) -> SamplingParams:
        """`own_format` is from a key that only the caller's protocol has."""
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequestError("min_tokens", "min_tokens must be at most max_tokens.")
        params = self.to_params(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            seed=self.seed,
            model_defaults=True,
        )
        response_format = self.response_format.constraint() if self.response_format else None
        constraint = only_constraint(own_format, response_format, params.constraint)
        return structs.replace(params, constraint=constraint)


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Envelope(Struct, Generic[_Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[_Choice]
    usage: Usage | None
    prompt_token_ids: TokenIdsOrUnset = UNSET


def finish_reason(event: Finished) -> FinishReason:
    return "tool_calls" if event.called_tools else _FINISH_REASONS[type(event.reason)]


class OpenAIFormat(ABC):
    """The envelope and the usage; an API adds its choices."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    envelope_has_prompt_ids: ClassVar[bool] = False  # Otherwise each choice has its own.

    def __init__(self, request: OpenAIRequest, rid: str, model: ServedModel) -> None:
        self.tokenizer = model.tokenizer
        self._stream_options = request.stream_options
        self._returns_token_ids = request.return_token_ids
        self._id = rid
        self._model_name = model.name
        self._created = int(time.time())

    @abstractmethod
    def choice(self, sequence: SequenceState, events: Sequence[Event]) -> object:
        """A sequence's part of a whole reply."""

    @abstractmethod
    def chunk_choices(self, sequence: SequenceState, events: Sequence[Event]) -> Iterable[object]:
        """Each of these is streamed in a chunk of its own."""

    def token_ids(self, token_ids: Sequence[int]) -> TokenIdsOrUnset:
        return lazy(token_ids, len(token_ids)) if self._returns_token_ids else UNSET

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        choices = (self.choice(sequence, sequence.take_events()) for sequence in sequences)
        lazy_choices = one_at_a_time(choices, len(sequences))
        reply = self._wrap(self.reply_object, lazy_choices, _total_usage(sequences))
        if self.envelope_has_prompt_ids:
            reply.prompt_token_ids = self.token_ids(sequences[0].prompt)
        return reply

    def chunks(self, sequence: SequenceState, events: Sequence[Event]) -> Iterable[object]:
        is_continuous = self._stream_options.continuous_usage_stats
        usage = _usage([sequence], [sequence]) if is_continuous else None
        choices = self.chunk_choices(sequence, events)
        chunks = [self._wrap(self.chunk_object, [choice], usage) for choice in choices]
        if self.envelope_has_prompt_ids and events and isinstance(events[0], Started):
            chunks[0].prompt_token_ids = self.token_ids(sequence.prompt)
        return chunks

    def last_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        if not self._stream_options.include_usage:
            return []
        return [self._wrap(self.chunk_object, [], _total_usage(sequences))]

    def _wrap(self, kind: str, choices: list[object], usage: Usage | None) -> Envelope[object]:
        return Envelope(self._id, kind, self._created, self._model_name, choices, usage)


def _total_usage(sequences: Sequence[SequenceState]) -> Usage:
    firsts = [each for each in sequences if each.sample_index == 0]  # A prompt counts only once.
    return _usage(firsts, sequences)


def _usage(prompts: Sequence[SequenceState], outputs: Sequence[SequenceState]) -> Usage:
    prompt_tokens = sum(len(each.prompt) for each in prompts)
    completion_tokens = sum(each.completion_tokens for each in outputs)
    return Usage(
        prompt_tokens,
        completion_tokens,
        prompt_tokens + completion_tokens,
        PromptTokensDetails(sum(each.cached_tokens for each in prompts)),
        CompletionTokensDetails(sum(each.reasoning_tokens for each in outputs)),
    )

"""The request keys and the reply fields that OpenAI's Completions and Chat APIs share."""

import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from msgspec import UNSET, Struct, UnsetType
from pydantic import BaseModel, ConfigDict, Field, model_validator

from server.core.protocol import TokenLogprobs
from server.frontend.errors import InvalidRequestError
from server.frontend.events import Aborted, Finished, ReachedLength, SequenceEvent, Started, Stopped
from server.frontend.grammar.constraint import Constraint, json_object, json_schema
from server.frontend.request import GenerationRequest, SamplingParams
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import lazy, one_at_a_time
from server.http.bodies.replies import StreamFormatter
from server.http.bodies.schemas import (
    OPENAI_SPELLINGS,
    Count,
    Items,
    KeepLastTokens,
    LenientBody,
    Rid,
    SamplingFields,
    SchedulingFields,
    Seed,
    TopLogprobs,
    Unsupported,
    field_error,
)

_Choice = TypeVar("_Choice")

TokenIdsOrUnset = list[int] | UnsetType
FinishReason = Literal["stop", "tool_calls", "length", "abort"]
_FINISH_REASONS: dict[type, FinishReason] = {
    Stopped: "stop",
    ReachedLength: "length",
    Aborted: "abort",
}
_REGEX_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


class StreamOptions(LenientBody):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        default=False, description="Report the choice's usage so far in every chunk."
    )


class _SchemaHolder(BaseModel):
    # A field cannot be named `schema`, which is a method of BaseModel.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="Refuse what cannot be enforced.")


class NamedSchema(_SchemaHolder):
    @model_validator(mode="before")
    @classmethod
    def _not_the_schema_itself(cls, data: Any) -> Any:
        keywords = {"type", "properties", "$ref", "anyOf", "enum"}
        if isinstance(data, dict) and data.get("schema") is None and keywords & data.keys():
            raise field_error("schema", "Put the schema under this key")
        return data


class ResponseFormat(_SchemaHolder):
    """Has a `schema` of its own, because llama.cpp's clients send one with `json_object`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        holder = self.json_schema if self.json_schema and self.type == "json_schema" else self
        if holder.schema_ is None:
            return json_object("response_format")
        return json_schema(
            holder.schema_, "response_format", strict=bool(holder.strict or self.strict)
        )

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise field_error("json_schema", "Field required")
        return self


class StructuredOutputs(BaseModel):
    """vLLM's form of a grammar. Give one of the first five keys."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    json_: str | dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = Field(default=None, min_length=1)
    grammar: str | None = Field(default=None, description="GBNF, or Lark if it has no `::=`.")
    # vLLM's clients may send these options with their defaults.
    disable_fallback: bool | None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    def constraints(self) -> Iterator[Constraint]:
        if self.json_ is not None:
            yield json_schema(self.json_, "structured_outputs.json")
        if self.json_object:
            yield json_object("structured_outputs.json_object")
        if self.regex is not None:
            yield Constraint("regex", self.regex, "structured_outputs.regex")
        if self.choice is not None:
            pattern = "|".join(text.translate(_REGEX_ESCAPES) for text in self.choice)
            yield Constraint("regex", pattern, "structured_outputs.choice")
        if (grammar := self.grammar) is not None:
            is_gbnf = "::=" in grammar
            yield Constraint("ebnf" if is_gbnf else "lark", grammar, "structured_outputs.grammar")


class OpenAIRequest(SamplingFields, SchedulingFields):
    """An omitted sampling key takes its value from generation_config.json, if that has one."""

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    seed: Seed | None = None
    min_tokens: Count = 0
    max_thinking_tokens: Count | None = Field(default=None, description="Ends the reasoning.")
    rid: Rid | None = Field(default=None, description="The reply's id, for /abort_request.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = Field(default=False, description="Add the prompt and output ids.")
    truncate_prompt_tokens: KeepLastTokens = None

    # Unknown keys are ignored. These are refused, because they would change the answer.
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structural_tag", "grammar"), ("", {})),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "prompt_embeds"), ()),
        **dict.fromkeys(("bad_words", "stop_regex", "logits_processors"), ([],)),
        **dict.fromkeys(("custom_logit_processor", "session_params"), ("", {})),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("return_hidden_states", "return_tokens_as_token_ids"), (False,)),
        **dict.fromkeys(("best_of", "typical_p"), (1,)),
    }

    misplaced: ClassVar[Mapping[str, str]] = {
        "sampling_params": "Only /generate takes this. Put its keys at the top level of the body",
        **{key: f"On this route it is named {name}" for key, name in OPENAI_SPELLINGS.items()},
    }

    def generation_request(self, **fields: Any) -> GenerationRequest:
        return super().generation_request(keep_last_tokens=self.truncate_prompt_tokens, **fields)

    def reply_id(self, prefix: str) -> str:
        return self.rid or f"{prefix}{os.urandom(16).hex()}"

    def sampling_params(
        self, max_tokens: int | None, output_format: Constraint | None = None
    ) -> SamplingParams:
        """Convert the sampling keys. `output_format` is a grammar from a subclass's own key."""
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequestError("min_tokens", "min_tokens must be at most max_tokens.")
        return self.to_params(
            output_format,
            self.response_format.constraint() if self.response_format else None,
            *(self.structured_outputs.constraints() if self.structured_outputs else ()),
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            max_thinking_tokens=self.max_thinking_tokens,
            seed=self.seed,
            model_defaults=True,
        )


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # from 1; None if the token is not among the alternatives
    decoded_token: str


# For each position, the candidates by token id.
PromptLogprobs = list[dict[str, RankedLogprob] | None] | UnsetType


class PromptLogprobsRequest(OpenAIRequest):
    """Adds vLLM's `prompt_logprobs`.

    The engine scores as many alternatives for the prompt as for the output. So a request asks it
    for the larger number, and each part of the reply keeps its own number.
    """

    prompt_logprobs: TopLogprobs | None = Field(
        default=None, description="Score each token of the prompt, and this many alternatives."
    )

    def generation_request(self, **fields: Any) -> GenerationRequest:
        if self.prompt_logprobs is not None:
            if self.stream:
                raise InvalidRequestError("prompt_logprobs", "A stream has no prompt_logprobs.")
            alternatives = max(fields["logprobs"] or 0, self.prompt_logprobs)
            fields |= {"logprobs": alternatives, "prompt_logprobs_from": 0}
        return super().generation_request(**fields)

    def format_prompt_logprobs(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> PromptLogprobs:
        if self.prompt_logprobs is None:
            return UNSET
        started = next((event for event in events if isinstance(event, Started)), Started())
        candidates = partial(_candidates, sequence.model.tokenizer, self.prompt_logprobs)
        positions = map(candidates, started.token_ids, started.scores())
        return lazy(positions, len(started.token_ids), 1 + self.prompt_logprobs)


def _candidates(
    tokenizer: Tokenizer, alternatives: int, token: int, scores: TokenLogprobs | None
) -> dict[str, RankedLogprob] | None:
    if scores is None:
        return None
    top = scores.top[:alternatives]
    ranks = {candidate: rank for rank, (_, candidate) in enumerate(top, 1)}
    # As in vLLM, the prompt's own token comes first. Some clients read it by position.
    return {
        str(candidate): RankedLogprob(
            logprob, ranks.get(candidate), tokenizer.token_bytes(candidate).decode(errors="replace")
        )
        for logprob, candidate in ((scores.logprob, token), *top)
    }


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


class OpenAIReply(Struct, Generic[_Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[_Choice]
    usage: Usage | None
    prompt_token_ids: TokenIdsOrUnset = UNSET
    prompt_logprobs: PromptLogprobs = UNSET


def finish_reason(event: Finished) -> FinishReason:
    return "tool_calls" if event.called_tools else _FINISH_REASONS[type(event.reason)]


class OpenAIFormatter(StreamFormatter):
    """Writes the reply's id, model and usage. Each API's subclass writes the choices."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_top_level_prompt_ids: ClassVar[bool] = (
        False  # If False, each choice has them, and the scores.
    )

    def __init__(self, request: PromptLogprobsRequest, rid: str) -> None:
        self.prompt_logprobs = request.format_prompt_logprobs
        self._stream_options = request.stream_options
        self._returns_token_ids = request.return_token_ids
        self._id = rid
        self._created = int(time.time())

    @abstractmethod
    def choice(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> object:
        """Build a sequence's choice for a reply that is not streamed."""

    @abstractmethod
    def chunk_choices(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> Iterable[object]:
        """Build the choices that report these events. Each is sent in a chunk of its own."""

    def token_ids(self, token_ids: Sequence[int]) -> TokenIdsOrUnset:
        return lazy(token_ids, len(token_ids)) if self._returns_token_ids else UNSET

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        first_events = sequences[0].take_events()
        choices = (
            self.choice(sequence, sequence.take_events() if sequence.index else first_events)
            for sequence in sequences
        )
        lazy_choices = one_at_a_time(choices, len(sequences))
        reply = self._wrap(self.reply_object, sequences[0], lazy_choices, _total_usage(sequences))
        if self.has_top_level_prompt_ids:
            reply.prompt_token_ids = self.token_ids(sequences[0].prompt)
            reply.prompt_logprobs = self.prompt_logprobs(sequences[0], first_events)
        return reply

    def chunks(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> Iterable[object]:
        is_continuous = self._stream_options.continuous_usage_stats
        usage = _usage([sequence], [sequence]) if is_continuous else None
        choices = self.chunk_choices(sequence, events)
        chunks = [self._wrap(self.chunk_object, sequence, [choice], usage) for choice in choices]
        if self.has_top_level_prompt_ids and events and isinstance(events[0], Started):
            chunks[0].prompt_token_ids = self.token_ids(sequence.prompt)
        return chunks

    def final_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        if not self._stream_options.include_usage:
            return []
        return [self._wrap(self.chunk_object, sequences[0], [], _total_usage(sequences))]

    def _wrap(
        self, kind: str, sequence: SequenceState, choices: list[object], usage: Usage | None
    ) -> OpenAIReply[object]:
        return OpenAIReply(self._id, kind, self._created, sequence.model.name, choices, usage)


def _total_usage(sequences: Sequence[SequenceState]) -> Usage:
    # A prompt counts once, however many samples it has.
    return _usage([sequence for sequence in sequences if sequence.sample_index == 0], sequences)


def _usage(prompts: Sequence[SequenceState], outputs: Sequence[SequenceState]) -> Usage:
    prompt_tokens = sum(len(sequence.prompt) for sequence in prompts)
    completion_tokens = sum(sequence.completion_tokens for sequence in outputs)
    return Usage(
        prompt_tokens,
        completion_tokens,
        prompt_tokens + completion_tokens,
        PromptTokensDetails(sum(sequence.cached_tokens for sequence in prompts)),
        CompletionTokensDetails(sum(sequence.reasoning_tokens for sequence in outputs)),
    )

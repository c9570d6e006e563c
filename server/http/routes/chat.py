"""`POST /v1/chat/completions`."""

import os
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from server.core.protocol import TokenLogprobs
from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.events import (
    Event,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolArgumentsDelta,
    ToolCallStarted,
)
from server.frontend.frontends import Frontends
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.bodies.responses import GenerationResponse
from server.http.bodies.schemas import Count, Items, TopLogprobs, Unsupported, example
from server.http.openapi import replies
from server.http.routes.chat_schemas import ChatFields, Message
from server.http.routes.openai import (
    Envelope,
    FinishReason,
    OpenAIFormat,
    OpenAIRequest,
    TokenIdsOrUnset,
    finish_reason,
)


class ChatRequest(ChatFields, OpenAIRequest):
    model_config = example(
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        max_completion_tokens=32,
    )

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: Count | None = Field(
        default=None, description="Without it, the answer may run to the end of the context."
    )
    max_tokens: Count | None = Field(default=None, description="Its older name.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    unsupported: ClassVar[Unsupported] = {
        **OpenAIRequest.unsupported,
        **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("echo", "add_special_tokens"), (False,)),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }

    def to_request(self, rid: str) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true.")
        limit = self.max_completion_tokens
        params = self.sampling_params(self.max_tokens if limit is None else limit)
        chat, logprobs = self.to_chat(self.messages), self.top_logprobs if self.logprobs else None
        return self.generation_request(rid, chat, "messages", params, logprobs=logprobs)


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[ChatTokenLogprob]


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ReplyToolCall(Struct, kw_only=True):
    index: int | UnsetType = UNSET  # only in a stream
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(Struct):
    """In a stream, only what is new."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ReplyToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: TokenIdsOrUnset = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: TokenIdsOrUnset = UNSET


def add_routes(router: APIRouter, frontends: Frontends) -> None:
    @router.post("/v1/chat/completions", tags=["OpenAI"])
    @replies(Envelope[ChatChoice], event=Envelope[ChatChunkChoice])
    async def chat_completions(request: ChatRequest) -> Response:
        """Answer a conversation, through the model's chat template."""
        rid = request.reply_id("chatcmpl")
        return GenerationResponse(
            frontends.pick(request.model),
            [request.to_request(rid)],
            lambda model: _Format(request, rid, model),
            rid=rid,
            stream=request.stream,
        )


class _Format(OpenAIFormat):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    envelope_has_prompt_ids = True

    def choice(self, sequence: SequenceState, events: Sequence[Event]) -> ChatChoice:
        texts, calls, tokens, reason = [], [], TextDelta(), None
        message = AssistantMessage("assistant")
        for event in events:
            if isinstance(event, TextDelta):
                texts.append(event.text)
                tokens = event  # The last has them all.
            elif isinstance(event, ReasoningDelta):
                message.reasoning_content = event.text
            elif isinstance(event, ToolCallStarted):
                calls.append(_new_call(event, UNSET))
            elif isinstance(event, ToolArgumentsDelta):
                calls[-1].function.arguments = event.text
            elif isinstance(event, Finished):
                reason = finish_reason(event)
        message.content = "".join(texts) or (None if calls else "")
        message.tool_calls = calls or UNSET
        logprobs, token_ids = self._logprobs(sequence, tokens), self.token_ids(tokens.token_ids)
        return ChatChoice(sequence.index, message, logprobs, reason, token_ids)

    def chunk_choices(self, sequence: SequenceState, events: Sequence[Event]) -> Iterator[object]:
        index = sequence.index
        for event in events:
            if isinstance(event, TextDelta):
                token_ids = self.token_ids(event.token_ids)
                if event.text or event.logprobs or token_ids:
                    message, logprobs = (
                        AssistantMessage(content=event.text),
                        self._logprobs(sequence, event),
                    )
                    yield ChatChunkChoice(index, message, logprobs, None, token_ids)
            elif isinstance(event, Finished):
                yield ChatChunkChoice(index, AssistantMessage(), None, finish_reason(event))
            else:
                yield ChatChunkChoice(index, _delta(event))

    def _logprobs(self, sequence: SequenceState, delta: TextDelta) -> ChatLogprobs | None:
        if sequence.request.logprobs is None:
            return None
        content = map(self._token_logprob, delta.token_ids, delta.logprobs)
        return ChatLogprobs(lazy(content, len(delta.token_ids), 1 + sequence.request.logprobs))

    def _token_logprob(self, token: int, scores: TokenLogprobs) -> ChatTokenLogprob:
        top = [Alternative(*self._entry(*each)) for each in scores.top]
        return ChatTokenLogprob(*self._entry(scores.logprob, token), top)

    def _entry(self, logprob: float, token: int) -> tuple[str, float, list[int]]:
        raw = self.tokenizer.token_bytes(token)
        return raw.decode(errors="replace"), logprob, list(raw)


def _delta(
    event: Started | ReasoningDelta | ToolCallStarted | ToolArgumentsDelta,
) -> AssistantMessage:
    if isinstance(event, Started):
        return AssistantMessage("assistant", "")
    if isinstance(event, ReasoningDelta):
        return AssistantMessage(reasoning_content=event.text)
    if isinstance(event, ToolCallStarted):
        return AssistantMessage(tool_calls=[_new_call(event, event.index)])
    call = ReplyToolCall(index=event.index, function=FunctionCall(arguments=event.text))
    return AssistantMessage(tool_calls=[call])


def _new_call(event: ToolCallStarted, index: int | UnsetType) -> ReplyToolCall:
    call_id, function = f"call_{os.urandom(12).hex()}", FunctionCall(name=event.name, arguments="")
    return ReplyToolCall(index=index, id=call_id, type="function", function=function)

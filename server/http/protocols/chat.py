"""OpenAI's Chat Completions API: `POST /v1/chat/completions`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import UNSET, Struct, UnsetType
from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, model_validator

from server.core.protocol import TokenLogprobs
from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.events import (
    Finished,
    ReasoningDelta,
    SequenceEvent,
    Started,
    TextDelta,
    ToolArgumentsDelta,
    ToolCallStarted,
)
from server.frontend.request import Chat, GenerationRequest, ImageSource, NamedTool
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import lazy
from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import (
    Body,
    Count,
    Items,
    LenientBody,
    TopLogprobs,
    Unsupported,
    example,
    field_error,
)
from server.http.context import ServerContext
from server.http.protocols.chat_messages import ChatMessage
from server.http.protocols.openai import (
    FinishReason,
    OpenAIFormatter,
    OpenAIReply,
    OpenAIRequest,
    PromptLogprobsRequest,
    TokenIdsOrUnset,
    finish_reason,
)


class _OrderedBody(LenientBody):
    """Remembers the order of its keys, because a chat template prints a tool in that order."""

    _keys: list[str]

    def for_template(self) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in self._keys}
        return {
            key: value.for_template() if isinstance(value, _OrderedBody) else value
            for key, value in values.items()
        }

    @model_validator(mode="wrap")
    @classmethod
    def _note_keys(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        result = validate(data)
        result._keys = [key for key in data if key in result.model_fields_set]
        return result


class ChatFunction(_OrderedBody):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default={}, description="A JSON schema.")
    strict: bool = Field(default=False, description="Make every call match the schema.")


class ChatTool(_OrderedBody):
    type: Literal["function"]
    function: ChatFunction


class FunctionName(LenientBody):
    name: str


class NamedChoice(LenientBody):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(LenientBody):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(LenientBody):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _refuse_reserved(variables: dict[str, Any]) -> dict[str, Any]:
    for key in ("messages", "add_generation_prompt"):
        if key in variables:
            raise field_error(key, "The server sets this variable, from the request's own keys")
    return variables


TemplateVariables = Annotated[
    dict[str, Any],
    AfterValidator(_refuse_reserved),
    Field(description="Variables for the template, such as enable_thinking."),
]


class ChatFields(Body):
    """The keys that shape a chat's prompt, other than its messages. /tokenize has them too."""

    tools: Items[ChatTool] = Field(default=[], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(
        default=None, description="`none` turns thinking off. Any other value turns it on."
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(
        default=False, description="Continue the last message instead of starting a new turn."
    )
    chat_template_kwargs: TemplateVariables = Field(default={})

    def to_chat(self, messages: list[ChatMessage]) -> Chat:
        choice, tools = self.tool_choice, self.tools
        if isinstance(choice, AllowedChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool.function.name in allowed]
            choice = choice.allowed_tools.mode
        images: list[ImageSource] = []
        return Chat(
            [turn for message in messages if (turn := message.for_template(images))],
            self.add_generation_prompt,
            self.chat_template_kwargs,
            tools=[tool.for_template() for tool in tools],
            tool_choice=choice if isinstance(choice, str) else NamedTool(choice.function.name),
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=None if self.reasoning_effort is None else self.reasoning_effort != "none",
            continue_final_message=self.continue_final_message,
            images=images,
        )


class ChatRequest(ChatFields, PromptLogprobsRequest):
    model_config = example(
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        max_completion_tokens=32,
    )

    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: Count | None = Field(
        default=None, description="Without it, the answer may run to the end of the context."
    )
    max_tokens: Count | None = Field(default=None, description="Use max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    unsupported: ClassVar[Unsupported] = {
        **OpenAIRequest.unsupported,
        **dict.fromkeys(("audio", "web_search_options", "chat_template", "moderation"), ()),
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
        return self.generation_request(
            rid=rid, prompt=chat, prompt_param="messages", params=params, logprobs=logprobs
        )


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
    """The reply's message. In a stream it holds only what is new."""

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


async def chat_completions(
    context: ServerContext, request: ChatRequest
) -> PendingReply[OpenAIReply[ChatChoice], OpenAIReply[ChatChunkChoice]]:
    """Answer a conversation, using the model's chat template."""
    frontend, rid = context.frontends.pick(request.model), request.reply_id("chatcmpl-")
    formatter = _ChatFormatter(request, rid)
    return PendingReply(frontend, [request.to_request(rid)], formatter, rid, request.stream)


class _ChatFormatter(OpenAIFormatter):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_top_level_prompt_ids = True

    def __init__(self, request: ChatRequest, rid: str) -> None:
        super().__init__(request, rid)
        self._request = request

    def choice(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> ChatChoice:
        texts, calls, tokens, reason = [], [], TextDelta(), None
        message = AssistantMessage("assistant")
        for event in events:
            if isinstance(event, TextDelta):
                texts.append(event.text)
                tokens = event  # The last TextDelta carries all the tokens.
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

    def chunk_choices(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> Iterator[object]:
        index = sequence.index
        for event in events:
            if isinstance(event, TextDelta):
                token_ids = self.token_ids(event.token_ids)
                if event.text or event.logprobs or token_ids:
                    message = AssistantMessage(content=event.text)
                    logprobs = self._logprobs(sequence, event)
                    yield ChatChunkChoice(index, message, logprobs, None, token_ids)
            elif isinstance(event, Finished):
                yield ChatChunkChoice(index, AssistantMessage(), None, finish_reason(event))
            elif isinstance(event, Started):
                yield ChatChunkChoice(index, AssistantMessage("assistant", ""))
            elif isinstance(event, ReasoningDelta):
                yield ChatChunkChoice(index, AssistantMessage(reasoning_content=event.text))
            elif isinstance(event, ToolCallStarted):
                call = _new_call(event, event.index)
                yield ChatChunkChoice(index, AssistantMessage(tool_calls=[call]))
            else:
                call = ReplyToolCall(index=event.index, function=FunctionCall(arguments=event.text))
                yield ChatChunkChoice(index, AssistantMessage(tool_calls=[call]))

    def _logprobs(self, sequence: SequenceState, delta: TextDelta) -> ChatLogprobs | None:
        if not self._request.logprobs:
            return None
        alternatives = self._request.top_logprobs
        entry = partial(_token_logprob, sequence.model.tokenizer, alternatives)
        content = map(entry, delta.token_ids, delta.logprobs)
        return ChatLogprobs(lazy(content, len(delta.token_ids), 1 + alternatives))


def _token_logprob(
    tokenizer: Tokenizer, alternatives: int, token: int, scores: TokenLogprobs
) -> ChatTokenLogprob:
    top = [Alternative(*_describe_token(tokenizer, *pair)) for pair in scores.top[:alternatives]]
    return ChatTokenLogprob(*_describe_token(tokenizer, scores.logprob, token), top)


def _describe_token(
    tokenizer: Tokenizer, logprob: float, token: int
) -> tuple[str, float, list[int]]:
    raw = tokenizer.token_bytes(token)
    return raw.decode(errors="replace"), logprob, list(raw)


def _new_call(event: ToolCallStarted, index: int | UnsetType) -> ReplyToolCall:
    call_id, function = f"call_{os.urandom(12).hex()}", FunctionCall(name=event.name, arguments="")
    return ReplyToolCall(index=index, id=call_id, type="function", function=function)

"""OpenAI's Responses API: `POST /v1/responses`. The server stores no conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Raw, Struct
from pydantic import BaseModel, Field, field_validator

from server.frontend import limits
from server.frontend.events import ReachedLength, Stopped
from server.frontend.grammar.constraint import json_object, json_schema
from server.frontend.json_values import is_json
from server.frontend.request import Chat, NamedTool, SamplingParams, ToolChoice
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import Count, Items, LenientBody, Unsupported, example, field_error
from server.http.context import ServerContext
from server.http.errors import ApiError
from server.http.protocols.blocks import BlockFormatter, NamedEvent, ReplyBlock
from server.http.protocols.conversation import (
    Conversation,
    ConversationRequest,
    SchemaFormat,
    by_type,
    function_tool,
    tag,
)

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("reasoning", "text", "tool_choice", "tools"),
)


def _as_sent(model: BaseModel) -> dict[str, object]:
    return {"schema" if key == "json_schema" else key: value for key, value in vars(model).items()}


class InputText(LenientBody):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


def _texts(content: str | list[InputText]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class InputMessage(LenientBody):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[InputText] = ""

    def add_to(self, conversation: Conversation) -> None:
        role = "system" if self.role == "developer" else self.role
        conversation.add_text(role, _texts(self.content))


class InputReasoning(LenientBody):
    type: Literal["reasoning"]
    content: Items[InputText] = Field(default=[])
    summary: Items[InputText] = Field(default=[])

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning(_texts(self.content or self.summary))


class InputFunctionCall(LenientBody):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, self.name, self.arguments)


class InputFunctionOutput(LenientBody):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[InputText]

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, _texts(self.output))


_InputItem = Annotated[
    Annotated[InputMessage, tag("message")]
    | Annotated[InputReasoning, tag("reasoning")]
    | Annotated[InputFunctionCall, tag("function_call")]
    | Annotated[InputFunctionOutput, tag("function_call_output")],
    by_type("messages, reasoning, function calls and their outputs", default="message"),
]


class FunctionReference(LenientBody):
    type: Literal["function"]
    name: str = Field(min_length=1)


class ResponsesFunction(FunctionReference):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedFunctions(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionReference]


_ToolChoiceObject = Annotated[
    Annotated[FunctionReference, tag("function")]
    | Annotated[AllowedFunctions, tag("allowed_tools")],
    by_type("function and allowed_tools"),
]


class PlainFormat(LenientBody):
    type: Literal["text", "json_object"]


class TextOptions(LenientBody):
    format: Annotated[
        Annotated[PlainFormat, tag("text")]
        | Annotated[PlainFormat, tag("json_object")]
        | Annotated[SchemaFormat, tag("json_schema")],
        by_type("text, json_object and json_schema"),
    ] = PlainFormat(type="text")


class ReasoningOptions(LenientBody):
    effort: str | None = Field(default=None, description="Any value but `none` turns thinking on.")


class ResponsesRequest(ConversationRequest):
    model_config = example(input="What is the capital of France?", max_output_tokens=32)

    input: str | Annotated[Items[_InputItem], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = Field(default=None, description="An alias of max_output_tokens.")
    tools: Items[ResponsesFunction] = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | _ToolChoiceObject = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = Field(default=[])
    metadata: dict[str, Any] = Field(default={}, description="Echoed in the reply, and not stored.")

    unsupported: ClassVar[Unsupported] = {
        **ConversationRequest.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        "background": (False,),
        "top_logprobs": (0,),
    }
    id_prefix = "resp_"
    prompt_param = "input"
    _echo: dict[str, Any]

    @property
    def echo(self) -> dict[str, Any]:
        """Return the request's keys that every reply repeats, already encoded as JSON."""
        return self._echo

    def model_post_init(self, context: object) -> None:
        if self.max_output_tokens is None:
            self.max_output_tokens = self.max_tokens
        super().model_post_init(context)
        encode = msgspec.json.Encoder(enc_hook=_as_sent).encode
        self._echo = {key: msgspec.Raw(encode(getattr(self, key))) for key in _ECHOED}

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise field_error(None, "Ask /v1/chat/completions for logprobs")
        return include

    def to_chat(self) -> Chat:
        conversation = Conversation(self.prompt_param)
        if self.instructions:
            conversation.add_text("system", [self.instructions])
        if isinstance(self.input, str):
            conversation.add_text("user", [self.input])
        else:
            for item in self.input:
                item.add_to(conversation)
        tools, choice = self._offered_tools()
        effort = self.reasoning.effort
        return Chat(
            conversation.messages(),
            variables=self.chat_template_kwargs,
            tools=[function_tool(**vars(tool) | {"type": None}) for tool in tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=None if effort is None else effort != "none",
        )

    def to_sampling(self) -> SamplingParams:
        output, constraint = self.text.format, None
        if isinstance(output, SchemaFormat):
            constraint = json_schema(output.json_schema, "text.format.schema")
        elif output.type == "json_object":
            constraint = json_object("text.format")
        return self.sampling_params(self.max_output_tokens, constraint)

    def _offered_tools(self) -> tuple[list[ResponsesFunction], ToolChoice]:
        choice = self.tool_choice
        if isinstance(choice, AllowedFunctions):
            allowed = {tool.name for tool in choice.tools}
            return [tool for tool in self.tools if tool.name in allowed], choice.mode
        return self.tools, choice if isinstance(choice, str) else NamedTool(choice.name)


Status = Literal["in_progress", "completed", "incomplete"]
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputMessage(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[Any] = []


class OutputFunctionCall(Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(Struct, tag="response", tag_field="object", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Status | Literal["failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: dict[str, str | None] | None = None
    error: dict[str, str] | None = None
    store: bool = False
    previous_response_id: None = None
    # The remaining keys echo the request.
    instructions: Raw
    max_output_tokens: Raw
    metadata: Raw
    parallel_tool_calls: Raw
    reasoning: Raw
    text: Raw
    tool_choice: Raw
    tools: Raw
    temperature: float | None
    top_p: float | None


async def responses(
    context: ServerContext, request: ResponsesRequest
) -> PendingReply[ResponseObject, NamedEvent]:
    """Answer a conversation. Nothing is stored, so each request must send its whole history."""
    return request.pending_reply(context, _ResponsesFormatter(request))


class _ResponsesFormatter(BlockFormatter):
    def __init__(self, request: ResponsesRequest) -> None:
        super().__init__()
        self._request = request
        self._created_at = int(time.time())
        self._event_numbers = itertools.count()
        self._has_started = False
        self._broken_calls: set[int] = set()

    def body(self, sequence: SequenceState) -> ResponseObject:
        response = self._empty_response(sequence)
        blocks = [block for block in self.blocks if block.index not in self._broken_calls]
        items = (self._item(block, self._status(block)) for block in blocks)
        response.output, response.usage = lazy(items, len(blocks)), _usage(sequence)
        reason = self.finished.reason if self.finished else None
        response.status = "completed" if isinstance(reason, Stopped) else "incomplete"
        if response.status == "incomplete":  # The API has no reason for an abort.
            cause = "max_output_tokens" if isinstance(reason, ReachedLength) else None
            response.incomplete_details = {"reason": cause}
        return response

    def on_start(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        self._has_started = True
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._empty_response(sequence))

    def on_block_start(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("response.content_part.added", block, part=_part(block))

    def on_block_delta(self, block: ReplyBlock, text: str) -> Iterator[NamedEvent]:
        yield self._text_event("delta", block, delta=text)

    def on_block_end(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        if block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("response.content_part.done", block, part=_part(block))
        elif not is_json(block.text):
            # The call was cut off, and a text block repeats it. The client must not run it.
            self._broken_calls.add(block.index)
        else:
            yield self._text_event("done", block, name=block.name, arguments=block.text)
        item = self._item(block, self._status(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def on_finish(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        response = self.body(sequence)
        yield self._event(f"response.{response.status}", response=response)

    def error_chunks(
        self, sequence: SequenceState, error: ApiError, request_id: str
    ) -> Iterator[NamedEvent]:
        if not self._has_started:
            yield from self.on_start(sequence)
        response, detail = self._empty_response(sequence), error.reply.error
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response.status, response.error = "failed", {"code": code, "message": detail.message}
        # The API reference documents the flat keys, but the SDK raises only if it sees `error`.
        yield self._event("error", **response.error, param=detail.param, error=detail)
        yield self._event("response.failed", response=response)

    def _empty_response(self, sequence: SequenceState) -> ResponseObject:
        request, params = self._request, self._request.generation.params
        return ResponseObject(
            id=request.generation.rid,
            created_at=self._created_at,
            model=sequence.model.name,
            temperature=params.temperature,
            top_p=params.top_p,
            **request.echo,
        )

    def _status(self, block: ReplyBlock) -> Status:
        if block.kind == "call":
            return "incomplete" if block.index in self._broken_calls else "completed"
        is_cut = self.finished is not None and not isinstance(self.finished.reason, Stopped)
        return "incomplete" if is_cut and block is self.blocks[-1] else "completed"

    def _item(self, block: ReplyBlock, status: Status) -> OutputItem:
        item_id, texts = _item_id(block), [block.text] if block.pieces else []
        if block.kind == "call":
            return OutputFunctionCall(item_id, status, f"call_{block.id}", block.name, block.text)
        if block.kind == "reasoning":
            return OutputReasoning(item_id, status, [ReasoningText(text) for text in texts])
        return OutputMessage(item_id, status, [OutputText(text) for text in texts])

    def _text_event(self, step: str, block: ReplyBlock, **fields: object) -> NamedEvent:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{_EVENT_STEMS[block.kind]}.{step}", block, **fields)

    def _block_event(self, kind: str, block: ReplyBlock, **fields: object) -> NamedEvent:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> NamedEvent:
        return {"type": kind, "sequence_number": next(self._event_numbers), **fields}


def _item_id(block: ReplyBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: ReplyBlock) -> OutputText | ReasoningText:
    return OutputText(block.text) if block.kind == "text" else ReasoningText(block.text)


def _usage(sequence: SequenceState) -> ResponseUsage:
    prompt, output = len(sequence.prompt), sequence.completion_tokens
    cached = {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": sequence.reasoning_tokens}
    return ResponseUsage(prompt, cached, output, reasoning, prompt + output)

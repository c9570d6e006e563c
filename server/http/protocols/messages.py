"""Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Raw, Struct, structs
from pydantic import Field

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.events import ReachedLength, Stopped
from server.frontend.grammar.constraint import Constraint, json_schema
from server.frontend.request import Chat, NamedTool, SamplingParams, ToolChoice
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import Count, Items, LenientBody, StopStrings, Unsupported, example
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
from server.http.protocols.hosted_tools import HOSTED, log_left_out
from server.http.protocols.message_content import Cacheable, MessageParam, TextBlockParam, texts_of

_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")


class ToolParam(Cacheable):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    defer_loading: bool = False

    def for_template(self) -> dict[str, Any]:
        schema, strict = self.input_schema, self.strict
        return function_tool(
            name=self.name, description=self.description, parameters=schema, strict=strict
        )


class ServerToolParam(Cacheable):
    type: str = Field(pattern=f"^({'|'.join(_SERVER_TOOLS)})(_|$)")


_Tool = Annotated[
    Annotated[ToolParam, tag("custom")] | Annotated[ServerToolParam, tag(HOSTED)],
    by_type("tools with an input_schema", default="custom", hosted=_SERVER_TOOLS),
]


class ToolChoiceParam(LenientBody):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequestError("tool_choice.name", "tool_choice needs the tool's name.")
        return NamedTool(self.name)


class ThinkingParam(LenientBody):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class OutputConfigParam(LenientBody):
    format: SchemaFormat | None = None


class MessagesRequest(ConversationRequest):
    model_config = example(
        messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=32
    )

    messages: Items[MessageParam] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | Items[TextBlockParam] = ""
    max_tokens: Count | None = None
    stop_sequences: StopStrings = Field(default=[])
    tools: Items[_Tool] = Field(default=[], description="Server tools are left out.")
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    thinking: ThinkingParam = ThinkingParam(type="disabled")
    output_config: OutputConfigParam = OutputConfigParam()
    output_format: SchemaFormat | None = Field(default=None, description="Prefer output_config.")
    cache_control: dict[str, Any] | None = None

    unsupported: ClassVar[Unsupported] = {
        **ConversationRequest.unsupported,
        **dict.fromkeys(("container", "thread", "compaction", "resumption"), ()),
        "mcp_servers": ([],),
    }
    id_prefix = "msg_"
    prompt_param = "messages"

    def to_chat(self) -> Chat:
        tools = [tool for tool in self.tools if isinstance(tool, ToolParam)]
        left_out = [tool.type for tool in self.tools if isinstance(tool, ServerToolParam)]
        log_left_out(left_out, _SERVER_TOOLS)
        # Without the search that Anthropic would run, the model could never find a deferred tool.
        may_defer = not any(kind.startswith("tool_search_tool") for kind in left_out)
        deferred = {
            tool.name: tool.for_template() for tool in tools if may_defer and tool.defer_loading
        }
        conversation = Conversation(self.prompt_param, deferred)
        if self.system:
            conversation.add_content("system", texts_of(self.system))
        for message in self.messages:
            if isinstance(message.content, str):
                conversation.add_content(message.role, [message.content])
            else:
                for block in message.content:
                    block.add_to(conversation, message.role)
        messages = conversation.messages()
        if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(
            messages,
            variables=self.chat_template_kwargs,
            tools=[tool.for_template() for tool in tools],
            deferred_tools=frozenset(deferred),
            tool_choice=self.tool_choice.to_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            continue_final_message=is_prefill,
            images=conversation.images,
        )

    def to_sampling(self) -> SamplingParams:
        params = self.sampling_params(self.max_tokens, self._constraint())
        if self.thinking.type != "disabled" and self.thinking.budget_tokens is not None:
            params = structs.replace(params, max_thinking_tokens=self.thinking.budget_tokens)
        return structs.replace(params, stop=self.stop_sequences or params.stop)

    def _constraint(self) -> Constraint | None:
        if (output := self.output_config.format) is not None:
            return json_schema(
                output.json_schema, "output_config.format.schema", strict=bool(output.strict)
            )
        if (output := self.output_format) is not None:
            return json_schema(
                output.json_schema, "output_format.schema", strict=bool(output.strict)
            )
        return None

    def asks_for_caching(self) -> bool:
        contents = (self.tools, self.system, *(message.content for message in self.messages))
        parts = (part for content in contents if not isinstance(content, str) for part in content)
        return self.cache_control is not None or any(part.cache_control for part in parts)


StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str  # We never check it, but clients drop a block without one from the history.


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Raw


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0


class MessageObject(Struct, tag="message"):
    id: str
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


async def messages(
    context: ServerContext, request: MessagesRequest
) -> PendingReply[MessageObject, NamedEvent]:
    """Answer a conversation, or continue its last message if that is the assistant's."""
    return request.pending_reply(context, _MessagesFormatter(request))


async def count_tokens(context: ServerContext, request: MessagesRequest) -> TokenCount:
    """Count the tokens of the prompt that /v1/messages would make from this body."""
    chat = request.generation.prompt
    assert isinstance(chat, Chat)
    tokenizer = await context.frontends.pick(request.model).tokenizer()
    return TokenCount(len(await tokenizer.tokenize_chat(chat)))


class _MessagesFormatter(BlockFormatter):
    def __init__(self, request: MessagesRequest) -> None:
        super().__init__()
        self._id = request.generation.rid
        self._max_tokens = request.max_tokens
        self._reports_caching = request.asks_for_caching()

    def body(self, sequence: SequenceState) -> MessageObject:
        content = lazy(map(_content_block, self.blocks), len(self.blocks))
        reason, matched = self._stop(sequence)
        usage = self._usage(sequence)
        return MessageObject(self._id, sequence.model.name, content, reason, matched, usage)

    def on_start(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        message = self.body(sequence)
        message.usage.output_tokens = 0
        yield {"type": "message_start", "message": message}

    def on_block_start(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        content = _content_block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def on_block_delta(self, block: ReplyBlock, text: str) -> Iterator[NamedEvent]:
        yield _delta(block, *_DELTAS[block.kind], text)

    def on_block_end(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def on_finish(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        reason, matched = self._stop(sequence)
        delta = {"stop_reason": reason, "stop_sequence": matched}
        yield {"type": "message_delta", "delta": delta, "usage": self._usage(sequence)}
        yield {"type": "message_stop"}

    def error_chunks(
        self, sequence: SequenceState, error: ApiError, request_id: str
    ) -> Iterator[NamedEvent]:
        yield msgspec.to_builtins(error.anthropic_reply(request_id))

    def _stop(self, sequence: SequenceState) -> tuple[StopReason | None, str | None]:
        if self.finished is None:
            return None, None
        match self.finished.reason:
            case Stopped() if self.finished.called_tools:
                return "tool_use", None
            case Stopped(str(matched)):
                return "stop_sequence", matched
            case Stopped():
                return "end_turn", None
            case ReachedLength(length) if length != self._max_tokens:
                return "model_context_window_exceeded", None
        return "max_tokens", None  # also for an abort, which has no stop reason in this API

    def _usage(self, sequence: SequenceState) -> MessageUsage:
        # `input_tokens` excludes cache reads, which only a client that uses caching adds back.
        cached = sequence.cached_tokens if self._reports_caching else 0
        return MessageUsage(len(sequence.prompt) - cached, sequence.completion_tokens, cached)


def _content_block(block: ReplyBlock) -> ContentBlock:
    if block.kind == "call":
        return ToolUseBlock(f"toolu_{block.id}", block.name, Raw(block.text or "{}"))
    if block.kind == "reasoning":
        return ThinkingBlock(block.text, block.id if block.pieces else "")
    return TextBlock(block.text)


def _delta(block: ReplyBlock, kind: str, key: str, text: str) -> NamedEvent:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

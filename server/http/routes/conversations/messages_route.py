"""`POST /v1/messages` and `/v1/messages/count_tokens`: Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from fastapi import APIRouter, Response
from msgspec import Raw, Struct

from server.frontend.events import ReachedLength, Stopped
from server.frontend.frontends import Frontends
from server.frontend.lifecycle import ServedModel
from server.frontend.request import Chat
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.bodies.responses import GenerationResponse, JsonResponse, NamedEvent
from server.http.errors import ApiError
from server.http.openapi import replies
from server.http.routes.conversations.blocks import Block, BlockFormat
from server.http.routes.conversations.messages_request import MessagesRequest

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
    signature: str  # Never checked. Clients drop a block that has none from their history.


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


def add_routes(router: APIRouter, frontends: Frontends) -> None:
    @router.post("/v1/messages", tags=["Anthropic"])
    @replies(MessageObject, event=NamedEvent)
    async def messages(request: MessagesRequest) -> Response:
        """Answer a conversation, or continue its last message if that is the assistant's."""
        return GenerationResponse(
            frontends.pick(request.model),
            [request.generation],
            lambda model: _Format(request, model),
            rid=request.generation.rid,
            stream=request.stream,
        )

    @router.post("/v1/messages/count_tokens", tags=["Anthropic"])
    @replies(TokenCount)
    async def count_tokens(request: MessagesRequest) -> Response:
        """The length of the prompt that /v1/messages would make of this body."""
        chat = request.generation.prompt
        assert isinstance(chat, Chat)
        frontend = frontends.pick(request.model)
        return JsonResponse(TokenCount(len(await frontend.tokenize_chat(chat))))


class _Format(BlockFormat):
    def __init__(self, request: MessagesRequest, model: ServedModel) -> None:
        super().__init__()
        self._id = request.generation.rid
        self._model = model
        self._max_tokens = request.max_tokens
        self._reports_caching = request.asks_for_caching()

    def body(self, sequence: SequenceState) -> MessageObject:
        content = lazy(map(_content_block, self.blocks), len(self.blocks))
        reason, matched = self._stop(sequence)
        usage = self._usage(sequence)
        return MessageObject(self._id, self._model.name, content, reason, matched, usage)

    def started(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        message = self.body(sequence)
        message.usage.output_tokens = 0
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Iterator[NamedEvent]:
        content = _content_block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grew(self, block: Block, text: str) -> Iterator[NamedEvent]:
        yield _delta(block, *_DELTAS[block.kind], text)

    def closed(self, block: Block) -> Iterator[NamedEvent]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        reason, matched = self._stop(sequence)
        delta = {"stop_reason": reason, "stop_sequence": matched}
        yield {"type": "message_delta", "delta": delta, "usage": self._usage(sequence)}
        yield {"type": "message_stop"}

    def failed(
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
        return "max_tokens", None  # also after an abort, which the API has no word for

    def _usage(self, sequence: SequenceState) -> MessageUsage:
        # `input_tokens` leaves out cache reads. Only a client that asks for caching adds them back.
        cached = sequence.cached_tokens if self._reports_caching else 0
        return MessageUsage(len(sequence.prompt) - cached, sequence.completion_tokens, cached)


def _content_block(block: Block) -> ContentBlock:
    if block.kind == "call":
        return ToolUseBlock(f"toolu_{block.id}", block.name, Raw(block.text or "{}"))
    if block.kind == "reasoning":
        return ThinkingBlock(block.text, block.id if block.pieces else "")
    return TextBlock(block.text)


def _delta(block: Block, kind: str, key: str, text: str) -> NamedEvent:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

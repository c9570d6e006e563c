"""`POST /v1/responses`: OpenAI's Responses API, with nothing stored."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from msgspec import Raw, Struct

from server.frontend.events import ReachedLength, Stopped
from server.frontend.frontends import Frontends
from server.frontend.lifecycle import ServedModel
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.bodies.responses import GenerationResponse, NamedEvent
from server.http.errors import ApiError
from server.http.openapi import replies
from server.http.routes.conversations.blocks import Block, BlockFormat
from server.http.routes.conversations.responses_request import ResponsesRequest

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
    # The rest is what the request said.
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


def add_routes(router: APIRouter, frontends: Frontends) -> None:
    @router.post("/v1/responses", tags=["OpenAI"])
    @replies(ResponseObject, event=NamedEvent)
    async def responses(request: ResponsesRequest) -> Response:
        """Answer a conversation. Nothing is stored, so each request brings its whole history."""
        return GenerationResponse(
            frontends.pick(request.model),
            [request.generation],
            lambda model: _Format(request, model),
            rid=request.generation.rid,
            stream=request.stream,
        )


class _Format(BlockFormat):
    def __init__(self, request: ResponsesRequest, model: ServedModel) -> None:
        super().__init__()
        self._request = request
        self._model_name = model.name
        self._created_at = int(time.time())
        self._numbers = itertools.count()
        self._has_started = False
        self._broken_calls: set[int] = set()

    def body(self, sequence: SequenceState) -> ResponseObject:
        response = self._bare_response()
        blocks = [block for block in self.blocks if block.index not in self._broken_calls]
        items = (self._item(block, self._status(block)) for block in blocks)
        response.output, response.usage = lazy(items, len(blocks)), _usage(sequence)
        reason = self.finished.reason if self.finished else None
        response.status = "completed" if isinstance(reason, Stopped) else "incomplete"
        if response.status == "incomplete":  # The API has no word for an abort.
            cause = "max_output_tokens" if isinstance(reason, ReachedLength) else None
            response.incomplete_details = {"reason": cause}
        return response

    def started(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        self._has_started = True
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._bare_response())

    def opened(self, block: Block) -> Iterator[NamedEvent]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("response.content_part.added", block, part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[NamedEvent]:
        yield self._text_event("delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[NamedEvent]:
        if block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("response.content_part.done", block, part=_part(block))
        elif block.is_broken_call:  # Left out of the final output, or the client would run it.
            self._broken_calls.add(block.index)
        else:
            yield self._text_event("done", block, name=block.name, arguments=block.text)
        item = self._item(block, self._status(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def ended(self, sequence: SequenceState) -> Iterator[NamedEvent]:
        response = self.body(sequence)
        yield self._event(f"response.{response.status}", response=response)

    def failed(
        self, sequence: SequenceState, error: ApiError, request_id: str
    ) -> Iterator[NamedEvent]:
        if not self._has_started:
            yield from self.started(sequence)
        response, detail = self._bare_response(), error.reply.error
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response.status, response.error = "failed", {"code": code, "message": detail.message}
        # The API's reference has the flat keys, and the SDK raises only for `error`.
        yield self._event("error", **response.error, param=detail.param, error=detail)
        yield self._event("response.failed", response=response)

    def _bare_response(self) -> ResponseObject:
        request, params = self._request, self._request.generation.params
        return ResponseObject(
            id=request.generation.rid,
            created_at=self._created_at,
            model=self._model_name,
            temperature=params.temperature,
            top_p=params.top_p,
            **request.echo,
        )

    def _status(self, block: Block) -> Status:
        if block.kind == "call":
            return "incomplete" if block.index in self._broken_calls else "completed"
        is_cut = self.finished is not None and not isinstance(self.finished.reason, Stopped)
        return "incomplete" if is_cut and block is self.blocks[-1] else "completed"

    def _item(self, block: Block, status: Status) -> OutputItem:
        item_id, texts = _item_id(block), [block.text] if block.pieces else []
        if block.kind == "call":
            return OutputFunctionCall(item_id, status, f"call_{block.id}", block.name, block.text)
        if block.kind == "reasoning":
            return OutputReasoning(item_id, status, [ReasoningText(text) for text in texts])
        return OutputMessage(item_id, status, [OutputText(text) for text in texts])

    def _text_event(self, step: str, block: Block, **fields: object) -> NamedEvent:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{_EVENT_STEMS[block.kind]}.{step}", block, **fields)

    def _block_event(self, kind: str, block: Block, **fields: object) -> NamedEvent:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> NamedEvent:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> OutputText | ReasoningText:
    return OutputText(block.text) if block.kind == "text" else ReasoningText(block.text)


def _usage(sequence: SequenceState) -> ResponseUsage:
    prompt, output = len(sequence.prompt), sequence.completion_tokens
    cached = {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": sequence.reasoning_tokens}
    return ResponseUsage(prompt, cached, output, reasoning, prompt + output)

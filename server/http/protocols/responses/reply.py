"""Writes a sequence's events as a Responses reply, whole or streamed."""

import itertools
import time
from collections.abc import Iterator

from msgspec import Raw

from server.frontend.events import ReachedLength, Stopped
from server.frontend.json_values import is_json
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import lazy
from server.http.errors import ApiError
from server.http.protocols.blocks import BlockFormatter, NamedEvent, ReplyBlock
from server.http.protocols.responses.custom_input import InputDecoder, read_input
from server.http.protocols.responses.output import (
    OutputCall,
    OutputCustomCall,
    OutputFunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputSearchCall,
    OutputText,
    ReasoningText,
    ResponseObject,
    ResponseUsage,
    Status,
)
from server.http.protocols.responses.request import ResponsesRequest

_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_EVENT_STEMS = {  # The API has no deltas for a tool search.
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "function": "response.function_call_arguments",
    "custom": "response.custom_tool_call_input",
}


class ResponsesFormatter(BlockFormatter):
    def __init__(self, request: ResponsesRequest) -> None:
        super().__init__()
        self._request = request
        self._tools = request.callable_tools
        self._created_at = int(time.time())
        self._event_numbers = itertools.count()
        self._has_started = False
        self._broken_calls: set[int] = set()
        self._input_decoder = InputDecoder()  # for the open block

    def body(self, sequence: SequenceState) -> ResponseObject:
        response = self._empty_response(sequence.model.name)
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
            yield self._event(kind, response=self._empty_response(sequence.model.name))

    def on_block_start(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        self._input_decoder = InputDecoder()
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("response.content_part.added", block, part=_part(block))

    def on_block_delta(self, block: ReplyBlock, text: str) -> Iterator[NamedEvent]:
        kind = self._kind(block)
        if kind == "custom":
            text = self._input_decoder.feed(text)
        if text and kind in _EVENT_STEMS:
            yield self._text_event("delta", block, delta=text)

    def on_block_end(self, block: ReplyBlock) -> Iterator[NamedEvent]:
        kind = self._kind(block)
        if block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("response.content_part.done", block, part=_part(block))
        elif not is_json(block.text):
            # The call was cut off, and a text block repeats it. The client must not run it.
            self._broken_calls.add(block.index)
        elif kind == "custom":
            if rest := self._input_decoder.finish(block.text):
                yield self._text_event("delta", block, delta=rest)
            yield self._text_event("done", block, input=read_input(block.text))
        elif kind == "function":
            name, _ = self._client_name(block)
            yield self._text_event("done", block, name=name, arguments=block.text)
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
        response, detail = self._empty_response(sequence.model.name), error.reply.error
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response.status, response.error = "failed", {"code": code, "message": detail.message}
        # The API reference documents the flat keys, but the SDK raises only if it sees `error`.
        yield self._event("error", **response.error, param=detail.param, error=detail)
        yield self._event("response.failed", response=response)

    def overflow_chunks(self, error: ApiError) -> list[NamedEvent]:
        # Codex recognizes an overflow only by this event. Other clients look for a 400.
        if not self._request.is_from_codex:
            return []
        response = self._empty_response(self._request.model or "")
        response.status = "failed"
        response.error = {"code": "context_length_exceeded", "message": str(error)}
        return [self._event("response.failed", response=response)]

    def _empty_response(self, model_name: str) -> ResponseObject:
        request, params = self._request, self._request.generation.params
        return ResponseObject(
            id=request.generation.rid,
            created_at=self._created_at,
            model=model_name,
            temperature=params.temperature,
            top_p=params.top_p,
            **request.echo,
        )

    def _status(self, block: ReplyBlock) -> Status:
        if block.kind == "call":
            return "incomplete" if block.index in self._broken_calls else "completed"
        is_cut = self.finished is not None and not isinstance(self.finished.reason, Stopped)
        return "incomplete" if is_cut and block is self.blocks[-1] else "completed"

    def _kind(self, block: ReplyBlock) -> str:
        """Return the block's kind or, for a call, the type of its tool."""
        if block.kind != "call":
            return block.kind
        tool = self._tools.get(block.name)
        return tool.tool.type if tool else "function"

    def _client_name(self, block: ReplyBlock) -> tuple[str, str | None]:
        """Return the name and the namespace of the tool that a block calls."""
        tool = self._tools.get(block.name)
        return (tool.name, tool.namespace) if tool else (block.name, None)

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{block.id}"

    def _call_item(self, block: ReplyBlock, status: Status) -> OutputCall:
        kind, item_id, call_id = self._kind(block), self._item_id(block), f"call_{block.id}"
        name, namespace = self._client_name(block)
        if kind == "function":
            return OutputFunctionCall(item_id, status, call_id, name, block.text, namespace)
        # Codex runs a call whatever its status is, so an unfinished one must carry no input.
        arguments = block.text if status == "completed" else "{}"
        if kind == "custom":
            text = read_input(arguments)
            return OutputCustomCall(item_id, status, call_id, name, text, namespace)
        return OutputSearchCall(item_id, status, call_id, Raw(arguments))

    def _item(self, block: ReplyBlock, status: Status) -> OutputItem:
        if block.kind == "call":
            return self._call_item(block, status)
        item_id, texts = self._item_id(block), [block.text] if block.pieces else []
        if block.kind == "reasoning":
            return OutputReasoning(item_id, status, [ReasoningText(text) for text in texts])
        return OutputMessage(item_id, status, [OutputText(text) for text in texts])

    def _text_event(self, step: str, block: ReplyBlock, **fields: object) -> NamedEvent:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{_EVENT_STEMS[self._kind(block)]}.{step}", block, **fields)

    def _block_event(self, kind: str, block: ReplyBlock, **fields: object) -> NamedEvent:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> NamedEvent:
        return {"type": kind, "sequence_number": next(self._event_numbers), **fields}


def _part(block: ReplyBlock) -> OutputText | ReasoningText:
    return OutputText(block.text) if block.kind == "text" else ReasoningText(block.text)


def _usage(sequence: SequenceState) -> ResponseUsage:
    prompt, output = len(sequence.prompt), sequence.completion_tokens
    cached = {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": sequence.reasoning_tokens}
    return ResponseUsage(prompt, cached, output, reasoning, prompt + output)

"""Responses, encoded by msgspec: JSON, and a generation as JSON or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, cast

import msgspec
from fastapi import Response

from server.frontend.events import Event
from server.frontend.frontend import Frontend
from server.frontend.generation import Generation
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import Pacer
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState
from server.http.access_log import RequestRecord
from server.http.asgi import Receive, Scope, Send
from server.http.bodies.encoding import PIECE_BYTES, encode
from server.http.errors import EXPECTED_ERRORS, ApiError, to_api_error

NamedEvent = dict[str, Any]

_SIZED_REPLY_BYTES = 2**20  # A longer reply is sent as it is made, with no Content-Length.
_JSON_HEADERS = ((b"content-type", b"application/json"),)
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),  # A proxy that compresses also buffers.
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


class Format(Protocol):
    """One protocol's wire format, for one request. Its long arrays should be `encoding.lazy`."""

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        """The body of a whole reply, from the events that each sequence still has."""

    def chunks(self, sequence: SequenceState, events: Sequence[Event]) -> Iterable[object]:
        """What a stream sends for these events."""

    def last_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        """What a stream sends once every sequence has finished."""


class NamedEventFormat(ABC):
    """A `Format` whose stream names each event by its `type`, and does not end in `[DONE]`."""

    @abstractmethod
    def failed(self, sequence: SequenceState, error: ApiError, request_id: str) -> Iterable[object]:
        """What ends the stream if generation fails."""

    def last_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        return ()


class GenerationResponse(Response):
    """Generates as it is sent, so that no sequence can outlive the response."""

    def __init__(
        self,
        frontend: Frontend,
        requests: Sequence[GenerationRequest],
        make_format: Callable[[ServedModel], Format],
        *,
        rid: str | None,
        stream: bool,
    ) -> None:
        super().__init__()
        self._generate = frontend.generate(requests, rid)
        self._make_format = make_format
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope["record"]
        async with self._generate as generation:
            wire_format = self._make_format(generation.model)
            try:
                if self._stream:
                    await _stream(generation, wire_format, record, send)
                    return
                sequences = await generation.result()
            finally:
                record.tokens = (
                    sum(len(each.prompt) for each in generation.sequences if not each.sample_index),
                    sum(each.completion_tokens for each in generation.sequences),
                )
        await _send_json(wire_format.reply(sequences), send)


class LongJsonResponse(Response):
    """For content with `encoding.lazy` arrays."""

    def __init__(self, content: object) -> None:
        super().__init__()
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _send_json(self._content, send)


async def _send_json(content: object, send: Send) -> None:
    body, pieces, pacer = bytearray(), iter(encode(content)), Pacer()
    headers: Sequence[tuple[bytes, bytes]] = _JSON_HEADERS
    for piece in pieces:
        body += piece
        if len(body) > _SIZED_REPLY_BYTES:
            break
        await pacer.pause()
    else:
        headers = (*headers, (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for piece in pieces:
        body += piece
        if len(body) > PIECE_BYTES:
            await _flush(body, send)
    await send({"type": "http.response.body", "body": bytes(body)})


async def _stream(
    generation: Generation, wire_format: Format, record: RequestRecord, send: Send
) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    body, since_pause = bytearray(), 0
    named = wire_format if isinstance(wire_format, NamedEventFormat) else None

    def head(chunk: object) -> bytes:
        name = f"event: {cast('NamedEvent', chunk)['type']}\n" if named else ""
        return f"{name}data: ".encode()

    try:
        async for sequence, events in generation.stream():
            for chunk in wire_format.chunks(sequence, events):
                body += head(chunk)
                for piece in encode(chunk):
                    if len(body) > PIECE_BYTES:
                        await _flush(body, send)
                    body += piece
                body += b"\n\n"
            if body:
                since_pause += len(body)
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
            if since_pause > PIECE_BYTES:  # With many sequences, the stream may never wait.
                since_pause = 0
                await asyncio.sleep(0)
        last = wire_format.last_chunks(generation.sequences)
    except EXPECTED_ERRORS as cause:
        record.note_error(error := to_api_error(cause))
        last = named.failed(generation.sequences[0], error, record.id) if named else [error.reply]
    frames = [head(chunk) + msgspec.json.encode(chunk) + b"\n\n" for chunk in last]
    if named is None:
        frames.append(b"data: [DONE]\n\n")
    await send({"type": "http.response.body", "body": b"".join(frames)})


async def _flush(body: bytearray, send: Send) -> None:
    await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
    body.clear()
    await asyncio.sleep(0)  # `send` lets others run only when the client is slow.

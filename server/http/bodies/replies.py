"""Turns what a handler returns into JSON or server-sent events, for the app and for `Engine`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from server.frontend.errors import InvalidRequestError, is_overflow
from server.frontend.events import SequenceEvent
from server.frontend.frontend import Frontend
from server.frontend.generation import Generation, PoolingJob
from server.frontend.offload import TimeSlicer
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState
from server.http.access_log import RequestRecord
from server.http.asgi import Send, TextReply
from server.http.bodies.encoding import PIECE_BYTES, encode
from server.http.errors import EXPECTED_ERRORS, ApiError, to_api_error

_Body = TypeVar("_Body")
_Chunk = TypeVar("_Chunk")

_SIZED_REPLY_BYTES = 2**20  # A longer reply is sent while it is encoded, with no Content-Length.
_JSON_HEADERS = ((b"content-type", b"application/json"),)
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),  # A proxy that compresses also buffers.
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
)


class Formatter(ABC):
    """Writes one request's reply in one protocol. Long arrays should be `encoding.lazy`."""

    @abstractmethod
    def reply(self, sequences: Sequence[SequenceState]) -> object:
        """Build the body of a reply that is not streamed, from the finished sequences."""


class StreamFormatter(Formatter):
    """The formatter of a protocol that can also stream. Each chunk is one server-sent event."""

    end_of_stream = b"data: [DONE]\n\n"

    @abstractmethod
    def chunks(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> Iterable[object]:
        """Build the chunks that report these events."""

    def final_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        return ()

    def error_chunks(
        self, sequence: SequenceState, error: ApiError, request_id: str
    ) -> Iterable[object]:
        return [error.reply]

    def overflow_chunks(self, error: ApiError) -> Sequence[object]:
        """Build a stream that reports a prompt that is too long. With none, the reply is a 400."""
        return ()

    def chunk_prefix(self, chunk: Any) -> bytes:
        return b"data: "


@dataclass
class PendingReply(Generic[_Body, _Chunk]):
    """Requests that have not been submitted yet, and the formatter of their reply.

    The code that sends the reply also runs the requests, so no sequence can outlive its reply.
    The type arguments name the body and the streamed chunk for the OpenAPI document.
    """

    frontend: Frontend
    requests: Sequence[GenerationRequest]
    formatter: Formatter
    rid: str | None  # names the whole batch for /abort_request
    stream: bool = False
    pooling_job: PoolingJob | None = None

    @asynccontextmanager
    async def run(self, record: RequestRecord | None) -> AsyncIterator[Generation]:
        async with self.frontend.generate(self.requests, self.rid, self.pooling_job) as generation:
            try:
                yield generation
            finally:
                if record is not None:
                    record.note_sequences(generation.sequences)

    async def result(self, record: RequestRecord | None = None) -> object:
        async with self.run(record) as generation:
            sequences = await generation.result()
        return self.formatter.reply(sequences)


async def to_json(reply: object, record: RequestRecord | None = None) -> bytearray:
    """Encode a whole reply, letting other tasks run between its pieces."""
    body, slicer = bytearray(), TimeSlicer()
    for piece in encode(await reply.result(record) if isinstance(reply, PendingReply) else reply):
        body += piece
        await slicer.yield_if_due()
    return body


async def send_reply(reply: object, record: RequestRecord, send: Send) -> None:
    if isinstance(reply, TextReply):
        length = (b"content-length", b"%d" % len(reply.body))
        headers = [(b"content-type", reply.content_type.encode()), length]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})
    elif not isinstance(reply, PendingReply):
        await _send_json(reply, send)
    elif not reply.stream:
        await _send_json(await reply.result(record), send)
    else:
        assert isinstance(reply.formatter, StreamFormatter)
        try:
            async with reply.run(record) as generation:
                await _send_stream(generation, reply.formatter, record, send)
        except InvalidRequestError as cause:
            error = to_api_error(cause)
            if not (is_overflow(cause) and (chunks := reply.formatter.overflow_chunks(error))):
                raise
            record.note_error(error)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await _end_stream(chunks, reply.formatter, send)


async def _send_json(content: object, send: Send) -> None:
    body, pieces, slicer = bytearray(), iter(encode(content)), TimeSlicer()
    headers: Sequence[tuple[bytes, bytes]] = _JSON_HEADERS
    for piece in pieces:
        body += piece
        if len(body) > _SIZED_REPLY_BYTES:
            break
        await slicer.yield_if_due()
    else:
        headers = (*headers, (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for piece in pieces:
        body += piece
        if len(body) > PIECE_BYTES:
            await _flush(body, send)
    await send({"type": "http.response.body", "body": bytes(body)})


async def _send_stream(
    generation: Generation, formatter: StreamFormatter, record: RequestRecord, send: Send
) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    body, bytes_since_pause = bytearray(), 0
    try:
        async for sequence, events in generation.stream():
            for chunk in formatter.chunks(sequence, events):
                body += formatter.chunk_prefix(chunk)
                for piece in encode(chunk):
                    if len(body) > PIECE_BYTES:
                        await _flush(body, send)
                    body += piece
                body += b"\n\n"
            if body:
                bytes_since_pause += len(body)
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
            # With many sequences an event is always ready, and this loop would never yield.
            if bytes_since_pause > PIECE_BYTES:
                bytes_since_pause = 0
                await asyncio.sleep(0)
        final = formatter.final_chunks(generation.sequences)
    except EXPECTED_ERRORS as cause:
        record.note_error(error := to_api_error(cause))
        final = formatter.error_chunks(generation.sequences[0], error, record.id)
    await _end_stream(final, formatter, send)


async def _end_stream(final: Iterable[object], formatter: StreamFormatter, send: Send) -> None:
    frames = [
        formatter.chunk_prefix(chunk) + msgspec.json.encode(chunk) + b"\n\n" for chunk in final
    ]
    await send({"type": "http.response.body", "body": b"".join(frames) + formatter.end_of_stream})


async def _flush(body: bytearray, send: Send) -> None:
    await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
    body.clear()
    await asyncio.sleep(0)  # `send` yields to other tasks only when the client is slow.

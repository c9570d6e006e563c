"""Frames messages on a stream socket: a length prefix, then that many bytes of MessagePack."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec import msgpack

LENGTH = struct.Struct("<I")


def frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def read_frame(stream: BinaryIO) -> bytes:
    """Read the next message's body from a buffered stream."""
    (size,) = LENGTH.unpack(_read_exactly(stream, LENGTH.size))
    return _read_exactly(stream, size)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError("the peer closed the connection")
    return data


class Deframer:
    """Splits a stream of bytes into messages of one type."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._buffer += data
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            with memoryview(self._buffer) as view:  # A prompt's logprobs are slow to copy.
                message = self._decoder.decode(view[LENGTH.size : end])
            del self._buffer[:end]
            yield message

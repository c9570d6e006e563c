"""Frames messages on a stream socket: a length prefix, then that many bytes of MessagePack."""

import struct
from typing import BinaryIO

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

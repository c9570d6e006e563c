"""Encodes a reply as JSON, piece by piece.

A reply can have millions of entries. Built at once, they would take gigabytes as Python objects,
and encoding them would stop the event loop for seconds. So a reply's long arrays are `lazy`: their
items are made, encoded and dropped a few at a time, as the client reads.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TypeVar, cast

import msgspec

_Item = TypeVar("_Item")

PIECE_BYTES = 2**16
_PIECE_ENTRIES = 1024
_GAP = b"\0"  # Valid JSON never has this byte, so it can mark where an array is left out.
_RAW_GAP = msgspec.Raw(_GAP)


def lazy(items: Iterable[_Item], count: int, entries_per_item: int = 1) -> list[_Item]:
    """Make an array for `encode`. A long one is typed as a list, but cannot be read as one."""
    if count * entries_per_item <= _PIECE_ENTRIES:
        return list(items)
    return cast("list[_Item]", _LazyArray(iter(items), max(1, _PIECE_ENTRIES // entries_per_item)))


def one_at_a_time(items: Iterable[_Item], count: int) -> list[_Item]:
    """Make a `lazy` array whose items may be large, so that each is encoded alone."""
    return lazy(items, count, _PIECE_ENTRIES)


class _LazyArray:
    def __init__(self, items: Iterator[object], batch_size: int) -> None:
        self._items = items
        self._batch_size = batch_size

    def contents(self) -> Iterator[bytes]:
        """Yield the JSON that goes between the array's brackets."""
        comma = b""
        while batch := list(islice(self._items, self._batch_size)):
            yield comma
            comma = b","
            text, arrays = _encode_around_arrays(batch)
            yield from _fill_gaps(text[1:-1], arrays)


class GrowingArray:
    """An array that a cumulative stream sends again and again. Each item is encoded only once."""

    def __init__(self) -> None:
        self._encoded = bytearray()
        self._pending: _LazyArray | None = None

    def extend(self, items: list[_Item] | _LazyArray) -> list[_Item]:
        """Append items and return the whole array. Pass it to `encode` before the next call."""
        if isinstance(items, _LazyArray):
            self._pending = items
        elif items:
            self._encoded += (b"," if self._encoded else b"") + msgspec.json.encode(items)[1:-1]
        if self._pending is None and len(self._encoded) <= PIECE_BYTES:
            return cast("list[_Item]", msgspec.Raw(b"[" + self._encoded + b"]"))
        return cast("list[_Item]", self)

    def contents(self) -> Iterator[bytes]:
        for start in range(0, len(self._encoded), PIECE_BYTES):
            yield bytes(self._encoded[start : start + PIECE_BYTES])
        if (pending := self._pending) is not None:
            self._pending = None
            if self._encoded:
                self._encoded += b","
                yield b","
            for piece in pending.contents():
                self._encoded += piece
                yield piece


_Array = _LazyArray | GrowingArray


def encode(value: object) -> Iterable[bytes]:
    """Encode a value as JSON, in pieces that each take at most about a millisecond."""
    text, arrays = _encode_around_arrays(value)
    if not arrays and len(text) <= PIECE_BYTES:
        return (text,)
    # Split long strings too, or every layer on the way to the socket would copy them whole.
    pieces = _fill_gaps(text, arrays)
    return (
        piece[start : start + PIECE_BYTES]
        for piece in pieces
        for start in range(0, len(piece), PIECE_BYTES)
    )


def _encode_around_arrays(value: object) -> tuple[bytes, list[_Array]]:
    """Encode a value with a gap in place of each lazy array, and return those arrays too."""
    arrays: list[_Array] = []
    return msgspec.json.encode(value, enc_hook=partial(_leave_gap, arrays)), arrays


def _leave_gap(arrays: list[_Array], array: _Array) -> msgspec.Raw:
    arrays.append(array)
    return _RAW_GAP


def _fill_gaps(text: bytes, arrays: list[_Array]) -> Iterator[bytes]:
    head, *tails = text.split(_GAP)
    yield head
    for array, tail in zip(arrays, tails, strict=True):
        yield b"["
        yield from array.contents()
        yield b"]" + tail

"""Decodes a JSON body with millions of token ids, piece by piece.

msgspec holds the GIL for a whole call. Making two million integers in one call would stop the event
loop for over 100 ms, even on another thread. Skipping over them is several times faster. So we
first split the body into its values, and then decode each long array of numbers in short calls.
"""

from typing import Any

from msgspec import Raw
from msgspec.json import decode as decode_whole

_PIECE_BYTES = 2**16


def decode(body: bytes) -> Any:
    """Return what `msgspec.json.decode` would, and let other threads run meanwhile."""
    if len(body) <= _PIECE_BYTES or not body.lstrip().startswith(b"{"):
        return decode_whole(body)
    values = decode_whole(body, type=dict[str, Raw])  # This also checks the syntax.
    return {key: _decode_value(bytes(value)) for key, value in values.items()}


def _decode_value(text: bytes) -> Any:
    # The limit on strings is low enough for one call.
    if len(text) <= _PIECE_BYTES or not text.startswith(b"[") or b'"' in text:
        return decode_whole(text)
    return _decode_flat_array(text) if text.find(b"[", 1) < 0 else _decode_batch(text)


def _decode_batch(text: bytes) -> Any:
    """Decode a valid array with no strings in it. Go row by row if it holds only flat arrays."""
    rows, end = [], 1
    while (start := text.find(b"[", end)) >= 0:
        gap, end = text[end:start], text.find(b"]", start) + 1
        if gap.strip() not in (b"", b",") or text.find(b"[", start + 1, end) >= 0:
            return decode_whole(text)
        rows.append(_decode_flat_array(text[start:end]))
    return rows if text[end:].strip() == b"]" else decode_whole(text)


def _decode_flat_array(text: bytes) -> list[Any]:
    """Decode a valid array with no strings or arrays in it, so that each comma ends an item."""
    items: list[Any] = []
    start, last = 1, len(text) - 1
    while start < last:
        end = text.find(b",", start + _PIECE_BYTES)
        end = last if end < 0 else end
        items += decode_whole(b"[%b]" % text[start:end])
        start = end + 1
    return items

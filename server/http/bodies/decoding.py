"""Decodes a JSON body with millions of token ids, piece by piece.

msgspec holds the GIL for a whole call. Making two million integers in one call would stop the event
loop for over 100 ms, even on another thread. Skipping over them is several times faster. So we
first split the body into its values, and then decode each long array of numbers in short calls.
"""

from typing import Any

from msgspec import Raw
from msgspec.json import decode as decode_whole

_PIECE_BYTES = 2**16
_MAX_DEPTH = 2  # A batch's prompts lie this deep. Each level costs another pass over the text.


def decode(text: bytes, depth: int = 0) -> Any:
    """Return what `msgspec.json.decode` would, and let other threads run meanwhile."""
    if len(text) <= _PIECE_BYTES:
        return decode_whole(text)
    first = text.lstrip()[:1]
    if depth == 0 and first == b"{":
        values = decode_whole(text, type=dict[str, Raw])
        return {key: decode(bytes(value), depth + 1) for key, value in values.items()}
    if depth == 0 or first != b"[" or b'"' in text:  # A body may have far fewer strings.
        return decode_whole(text)
    if text.find(b"[", 1) < 0:
        return _decode_flat_array(text)
    if depth < _MAX_DEPTH:
        return [decode(bytes(item), depth + 1) for item in decode_whole(text, type=list[Raw])]
    return decode_whole(text)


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

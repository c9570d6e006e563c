"""Extracts a custom tool's input from the JSON arguments of the function that stands for it."""

import re

import msgspec

INPUT_KEY = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_OPENING_CHARS = 64
# The part of a JSON string that can be decoded so far. It never ends inside a surrogate pair.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})*+'
)


def read_input(arguments: str) -> str:
    """Return the input of a finished call, even if the model gave its only argument another key."""
    try:
        values = msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return arguments
    only_value = next(iter(values.values()), "") if len(values) <= 1 else None
    text = values.get(INPUT_KEY, only_value)
    return text if isinstance(text, str) else arguments


class InputDecoder:
    """Decodes the input incrementally, if it is the first key of the streamed arguments.

    The texts that `feed` and `finish` return join to the result of `read_input`.
    """

    def __init__(self) -> None:
        self._pending = ""
        self._has_opened = False
        self._has_stopped = False
        self._decoded_chars = 0

    def feed(self, fragment: str) -> str:
        if self._has_stopped:
            return ""
        self._pending += fragment
        if not self._has_opened:
            if (opening := _OPENING.match(self._pending)) is None:
                self._has_stopped = len(self._pending) > _OPENING_CHARS
                return ""
            self._has_opened, self._pending = True, self._pending[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        self._has_stopped = self._pending.startswith('"')
        try:
            text = msgspec.json.decode(f'"{whole[0]}"', type=str)
        except msgspec.DecodeError:  # The parser will report the call as broken.
            self._has_stopped, text = True, ""
        self._decoded_chars += len(text)
        return text

    def finish(self, arguments: str) -> str:
        """Return the part of the input that `feed` has not returned."""
        return read_input(arguments)[self._decoded_chars :]

"""Scans text that is still being generated, for the reply parser and the tool syntaxes.

A parsing function is a generator that yields when it needs more text. It can therefore be plain
top-down code that reads each character once, and its result cannot depend on token boundaries.
"""

import re
from collections.abc import Callable, Generator
from io import StringIO
from typing import TypeVar

_Result = TypeVar("_Result")

Parsing = Generator[None, None, _Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")


class MismatchError(Exception):
    """The text does not have the expected syntax."""


class Markers:
    """A set of strings to search for. One may contain another only as a suffix."""

    def __init__(self, *strings: str) -> None:
        self.strings = strings
        prefixes = {string[:end] for string in strings for end in range(1, len(string))}
        whole, partial = ("|".join(map(re.escape, group)) for group in (strings, prefixes))
        self.pattern = re.compile(rf"({whole})|(?:{partial}|)\Z")


def discard(_: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._record: StringIO | None = None

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._position, self._ended = self._text[self._position :] + text, 0, is_last

    def start_recording(self) -> None:
        """Record the text that is consumed from here on, discarding any earlier recording."""
        self._record = StringIO()

    def stop_recording(self) -> str:
        record, self._record = self._record, None
        return record.getvalue() if record else ""

    def peek(self) -> Parsing[str]:
        """Return the next character without consuming it, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def take(self) -> Parsing[str]:
        if not (yield from self.peek()):
            raise MismatchError
        return self._advance(self._position + 1)

    def peek_run(self, run: re.Pattern[str], offset: int) -> Parsing[str]:
        """Return the run that starts `offset` characters ahead. Its pattern must be bounded."""
        while match := run.match(self._text, self._position + offset):
            if match.end() < len(self._text) or self._ended:
                return match[0]
            yield
        return ""

    def sees(self, literal: str, *, offset: int = 0, or_cut_short: bool = False) -> Parsing[bool]:
        """Return whether `literal` starts `offset` characters ahead, without consuming it."""
        end = offset + len(literal)
        while (ahead := self._text[self._position + offset : self._position + end]) != literal:
            if not literal.startswith(ahead):
                return False
            if self._ended:
                return or_cut_short
            yield
        return True

    def accept(self, literal: str, *, or_cut_short: bool = False) -> Parsing[bool]:
        """Consume `literal` if it comes next, and return whether it did."""
        if found := (yield from self.sees(literal, or_cut_short=or_cut_short)):
            self._advance(min(self._position + len(literal), len(self._text)))
        return found

    def expect(self, literal: str) -> Parsing[None]:
        if not (yield from self.accept(literal)):
            raise MismatchError

    def span(self, run: re.Pattern[str], sink: Sink = discard) -> Parsing[None]:
        """Consume a run of one character class, whose pattern has the form `[...]*`."""
        while True:
            if (match := run.match(self._text, self._position)) and match[0]:
                sink(self._advance(match.end()))
            if self._position < len(self._text) or self._ended:
                return
            yield

    def word(self, run: re.Pattern[str]) -> Parsing[str]:
        """Consume and return a run that must not be empty."""
        parts: list[str] = []
        yield from self.span(run, parts.append)
        if not parts:
            raise MismatchError
        return "".join(parts)

    def until(self, markers: Markers, sink: Sink) -> Parsing[str | None]:
        """Consume the text before the first marker. Return that marker, or None at the end."""
        while match := markers.pattern.search(self._text, self._position):  # The end matches too.
            end = len(self._text) if self._ended and not match[1] else match.start()
            if end > self._position:
                sink(self._advance(end))
            if match[1]:
                return match[1]
            if self._ended:
                break
            yield
        return None

    def rest(self, sink: Sink) -> Parsing[None]:
        while (yield from self.peek()):
            sink(self._advance(len(self._text)))

    def _advance(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self._record:
            self._record.write(text)
        return text

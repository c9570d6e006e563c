"""Splits a chat's reply into reasoning, text and tool calls while it is being generated."""

import re
from functools import cache
from io import StringIO
from typing import Literal

from msgspec import Struct, structs

from server.core.protocol import END_THINK, THINK
from server.frontend.events import Delta
from server.frontend.parsers.scanner import SPACE, Markers, MismatchError, Parsing, Scanner, Sink
from server.frontend.parsers.syntax import ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import ExtraCallError, Transcript

_NEW_LINES = re.compile(r"\n*")

# Whether the reply starts inside a reasoning block, may open one, or cannot have one.
ReasoningState = Literal["begun", "possible", "none"]


class ReplyFormat(Struct, frozen=True, kw_only=True):
    reasoning: ReasoningState = "none"
    reports_reasoning: bool = False  # If false, the reasoning is reported as text.
    syntax: ToolSyntax | None = None  # None disables tool-call parsing
    functions: ToolSchemas = {}
    parallel: bool = True
    text_or_calls: bool = False  # If true, a reply that starts as text has no calls.

    @property
    def markers(self) -> tuple[str, ...]:
        """Return the strings that the parser must see, even if they are special tokens."""
        tags = (THINK, END_THINK) if self.reports_reasoning else ()
        return tags + (self.syntax.markers if self.syntax else ())

    def parser(self) -> "ReplyParser":
        return ReplyParser(self)


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self.is_done = False  # set early if the rest of the reply is not wanted
        self.reasoning_tokens = 0
        self._format = reply_format
        self._scanner = Scanner()
        self._transcript = Transcript(self._scanner, parallel=reply_format.parallel)
        self._tokens = 0
        self._is_reasoning = False
        self._reader = self._read()

    @property
    def has_calls(self) -> bool:
        return self._transcript.complete_calls > 0

    @property
    def has_text(self) -> bool:
        return self._transcript.has_text

    def push(self, text: str) -> None:
        """Parse the text of one token."""
        self._tokens += 1
        self._feed(text, is_last=False)

    def finish(self, text: str = "") -> None:
        self._feed(text, is_last=True)

    def take(self) -> list[Delta]:
        return self._transcript.take()

    def _feed(self, text: str, *, is_last: bool) -> None:
        if not self.is_done:
            self._scanner.feed(text, is_last=is_last)
            try:
                next(self._reader)
            except (StopIteration, ExtraCallError):
                self.is_done = True
            if self._is_reasoning:
                self.reasoning_tokens = self._tokens

    def _read(self) -> Parsing[None]:
        scanner, transcript, syntax = self._scanner, self._transcript, self._format.syntax
        if self._format.reasoning != "none":
            yield from self._read_reasoning()
        while self._format.reports_reasoning and (yield from scanner.accept(END_THINK)):
            yield from scanner.span(SPACE)  # A model may close reasoning that is already closed.
        if syntax is not None:
            yield from scanner.span(SPACE, transcript.text)
            yield from self._read_calls(syntax)
            if self.has_calls or not self._format.text_or_calls:
                while (yield from scanner.until(syntax.openers, transcript.text)):
                    yield from self._read_calls(syntax)
        yield from scanner.rest(transcript.text)
        transcript.end_text()

    def _read_reasoning(self) -> Parsing[None]:
        scanner, transcript = self._scanner, self._transcript
        space: list[str] = []
        yield from scanner.span(SPACE, space.append)
        if self._format.reasoning == "possible" and not (yield from scanner.sees(THINK)):
            transcript.text("".join(space))
            return
        if not self._format.reports_reasoning:
            transcript.text("".join(space))
            yield from self._read_thoughts(transcript.text)
            if (yield from scanner.accept(END_THINK)):
                transcript.text(END_THINK)
            return
        self._is_reasoning = True
        if (yield from scanner.accept(THINK)):
            yield from scanner.span(_NEW_LINES)
        else:
            transcript.reasoning("".join(space).lstrip("\n"))
        yield from self._read_thoughts(transcript.reasoning)
        yield from scanner.accept(END_THINK)
        transcript.end_reasoning()
        self._is_reasoning = False
        yield from scanner.span(SPACE)

    def _read_thoughts(self, sink: Sink) -> Parsing[None]:
        """Consume the reasoning up to `</think>`, or up to the calls that end the reply."""
        scanner, syntax = self._scanner, self._format.syntax
        markers = _reasoning_ends(syntax.openers.strings if syntax else ())
        held = _HeldCalls(self._format, sink)
        while (marker := (yield from scanner.until(markers, held.push))) and marker != END_THINK:
            held.begin(self._tokens - 1)
            yield from scanner.expect(marker)
            held.push(marker)
        reasoning_tokens = self._tokens
        if marker is None and (calls := held.take_complete_calls()):
            scanner.feed(calls, is_last=True)
            reasoning_tokens = held.tokens_before
        held.release()
        if self._is_reasoning:
            self.reasoning_tokens = reasoning_tokens

    def _read_calls(self, syntax: ToolSyntax) -> Parsing[None]:
        # A failed call is emitted as text and never rescanned, which keeps the cost linear.
        self._scanner.start_recording()
        try:
            yield from syntax.read(self._scanner, self._transcript, self._format.functions)
        except MismatchError:
            self._transcript.abandon_call()
        self._scanner.stop_recording()


class _HeldCalls:
    """Holds back calls inside the reasoning, which count only if the reply ends with them.

    Invariant: while `_parser` is set, it has parsed `_text` and found nothing but calls in it.
    """

    def __init__(self, reply_format: ReplyFormat, sink: Sink) -> None:
        self.tokens_before = 0
        self._format = structs.replace(reply_format, reasoning="none", reports_reasoning=False)
        self._sink = sink
        self._text = StringIO()
        self._parser: ReplyParser | None = None

    def begin(self, tokens_before: int) -> None:
        """Start to hold text, unless an earlier call is still held."""
        if self._parser is None:
            self._parser, self.tokens_before = ReplyParser(self._format), tokens_before

    def push(self, text: str) -> None:
        if self._parser is None:
            self._sink(text)
            return
        self._text.write(text)
        self._parser.push(text)
        if self._parser.has_text:
            self.release()

    def take_complete_calls(self) -> str:
        """End the held text, and return it if it consists of complete calls."""
        if (parser := self._parser) is None:
            return ""
        parser.finish()
        return self._take() if parser.has_calls and not parser.has_text else ""

    def release(self) -> None:
        """Pass the held text on as reasoning."""
        self._sink(self._take())

    def _take(self) -> str:
        text, self._text, self._parser = self._text.getvalue(), StringIO(), None
        return text


@cache
def _reasoning_ends(openers: tuple[str, ...]) -> Markers:
    return Markers(END_THINK, *openers)

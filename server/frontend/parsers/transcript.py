"""Collects what the parsing functions find, and merges it into delta events."""

from io import StringIO

from msgspec import structs

from server.frontend import events
from server.frontend.parsers.scanner import Scanner

_TEXT, _REASONING = events.TextDelta(), events.ReasoningDelta("")


class ExtraCallError(Exception):
    """A second call has begun, although the request allows only one."""


class Transcript:
    """The parts of a reply that have not been taken yet.

    Invariants:
    - Trailing whitespace waits in `_space`, because whitespace around a call is not text.
    - Each entry of `_pending` is an event and a buffer for that event's text.
    """

    def __init__(self, scanner: Scanner, *, parallel: bool) -> None:
        self.complete_calls = 0
        self._scanner = scanner
        self._parallel = parallel
        self._pending: list[tuple[events.Delta, StringIO]] = []
        self._space = StringIO()
        self.has_text = self._follows_call = False
        self._started_calls = 0
        self._arguments: events.ToolArgumentsDelta | None = None  # set while a call is open
        self._open_call_at: int | None = None  # its index in `_pending`, until its start is taken

    def take(self) -> list[events.Delta]:
        pending, self._pending, self._open_call_at = self._pending, [], None
        return [
            structs.replace(delta, text=text.getvalue()) if text.tell() else delta
            for delta, text in pending
        ]

    def reasoning(self, text: str) -> None:
        if body := text.rstrip("\n"):
            self._add(_REASONING, self._take_space() + body)
        self._space.write(text[len(body) :])

    def end_reasoning(self) -> None:
        self._take_space()

    def text(self, text: str) -> None:
        if body := text.rstrip():
            held = self._take_space() + body
            is_first = self._follows_call and not self.has_text
            self._add(_TEXT, held.lstrip() if is_first else held)
            self.has_text, self._follows_call = True, False
        self._space.write(text[len(body) :])

    def end_text(self) -> None:
        if (space := self._take_space()) and not self._follows_call:
            self._add(_TEXT, space)

    def start_call(self, name: str) -> None:
        if self.complete_calls and not self._parallel:
            raise ExtraCallError
        self._open_call_at = len(self._pending)
        self._add(events.ToolCallStarted(self._started_calls, name), "")
        self._arguments = events.ToolArgumentsDelta(self._started_calls, "")
        self._started_calls += 1

    def arguments(self, text: str) -> None:
        assert self._arguments is not None
        self._add(self._arguments, text)

    def end_call(self) -> None:
        self.complete_calls += 1
        self._arguments = self._open_call_at = None
        self._follows_call = True
        self._take_space()
        self._scanner.start_recording()  # A later mismatch must not undo this call.

    def abandon_call(self) -> None:
        """Emit as text everything that was read since the last complete call."""
        if self._open_call_at is not None:
            del self._pending[self._open_call_at :]
            self._started_calls -= 1
        self._arguments = self._open_call_at = None
        self.text(self._scanner.stop_recording())

    def _take_space(self) -> str:
        if space := self._space.getvalue():
            self._space = StringIO()
        return space

    def _add(self, delta: events.Delta, text: str) -> None:
        if not self._pending or self._pending[-1][0] is not delta:
            self._pending.append((delta, StringIO()))
        self._pending[-1][1].write(text)

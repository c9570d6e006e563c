"""The interface that each family's tool-call syntax implements: parsing, writing and grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

from server.frontend.parsers.lark import LarkBuilder
from server.frontend.parsers.scanner import Markers, Parsing, Scanner
from server.frontend.parsers.schemas import Schema
from server.frontend.parsers.transcript import Transcript

ToolSchemas = Mapping[str, Schema]  # each function's parameters, by its name

NAME = re.compile(r"[^\s<>\[\]{}\"\\]*")  # excludes the delimiters of every syntax


class ToolSyntax(ABC):
    markers: tuple[str, ...]  # the strings that may be special tokens; the first opens a call
    openers: Markers  # what begins a call; `read` must consume part of it, or parsing would loop
    marks_every_call = True  # If false, a call with no opener may begin a reply.

    @abstractmethod
    def read(self, scanner: Scanner, transcript: Transcript, tools: ToolSchemas) -> Parsing[None]:
        """Parse one or more calls. Called at the start of a reply, and at each opener."""

    @abstractmethod
    def write(self, name: str, arguments: object) -> str:
        """Format a call as the model should write it."""

    @abstractmethod
    def opened_calls_rule(self, lark: LarkBuilder) -> str:
        """Return the rule for one or more calls, starting just after the first opening marker."""

    def calls_rule(self, lark: LarkBuilder) -> str:
        return lark.rule(f"{lark.marker(self.markers[0])} {self.opened_calls_rule(lark)}")

    def text_or_calls_rule(self, lark: LarkBuilder) -> str:
        """Return the rule for free text until a call opens, as one token or as plain text."""
        opener, text = self.markers[0], lark.text_without(*self.openers.strings)
        opening = lark.rule(f"{text}? {lark.marker(opener)}", lark.up_to(text, opener))
        return lark.rule(f"{text}?", f"{opening} {self.opened_calls_rule(lark)}")

    def call_id(self, original: str) -> str:
        """Convert a call id from the history to a form that the family's templates accept."""
        return original

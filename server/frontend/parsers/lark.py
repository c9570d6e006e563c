"""Builds the Lark grammar that constrains a reply to its tools' schemas."""

import re

from msgspec import Struct

from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint, lark_json
from server.frontend.json_values import dump_json
from server.frontend.limits import check
from server.frontend.parsers.schemas import Schema


class ToolFunction(Struct):
    name: str
    parameters: Schema
    is_strict: bool  # If false, keywords that no grammar can enforce are skipped.


class LarkBuilder:
    """Each method adds a definition, and returns an expression that later rules can use."""

    def __init__(self, functions: list[ToolFunction], *, parallel: bool) -> None:
        self.functions = functions  # those that the reply may call
        self._parallel = parallel
        self._lines: list[str] = []
        self._markers: dict[str, str] = {}
        self._json_chars = 0

    def rule(self, *alternatives: str) -> str:
        return self._define(f"rule{len(self._lines)}", "", " | ".join(alternatives))

    def terminal(self, expression: str) -> str:
        return self._define(f"TERMINAL{len(self._lines)}", "", expression)

    def text_without(self, *strings: str) -> str:
        """Match non-empty text that contains none of `strings`."""
        if not strings:
            return self.terminal("/(?s:.+)/")
        excluded = "|".join(re.escape(string).replace("/", r"\/") for string in strings)
        return self.terminal(f"/(?s:.+)/ & ~/(?s:.*)({excluded})(?s:.*)/")

    def up_to(self, text: str, end: str) -> str:
        """Match the terminal `text`, or nothing, and then the first occurrence of `end`."""
        return self._define(f"rule{len(self._lines)}", "[lazy]", f"{text}? {dump_json(end)}")

    def calls(self, call: str, separator: str) -> str:
        """Match one `call`, or several if the request allows parallel calls."""
        return f"{call} ({separator} {call})*" if self._parallel else call

    def marker(self, text: str) -> str:
        return self._markers.setdefault(text, f"marker{len(self._markers)}")

    def json(self, schema: Schema, is_strict: bool, param: str = "tools") -> str:
        expression = lark_json(schema, param, lenient=not is_strict)
        self._json_chars += len(expression)  # Definitions repeat, so this can outgrow the body.
        check(self._json_chars, limits.CHARS, "characters of grammars", param, "Shorten them")
        return self.rule(expression)

    def constraint(self, start: str) -> Constraint:
        source = "\n".join([f"start: {start}", *self._lines])
        markers = tuple((name, text) for text, name in self._markers.items())
        return Constraint("lark", source, "tools", markers)

    def _define(self, name: str, options: str, expression: str) -> str:
        self._lines.append(f"{name}{options}: {expression}")
        return name

"""Builds the Lark grammar that constrains a reply to its tools' schemas."""

import re

from msgspec import Struct, structs

from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint, Embedding, json_schema
from server.frontend.json_values import dump_json
from server.frontend.limits import check
from server.frontend.parsers.schemas import Schema


class TextInput(Struct):
    """A custom tool's one parameter, which is a string that follows a Lark grammar or a regex."""

    key: str
    grammar: Constraint


class ToolFunction(Struct):
    name: str
    parameters: Schema
    is_strict: bool  # If false, keywords that no grammar can enforce are skipped.
    text_input: TextInput | None = None  # replaces `parameters`


class LarkBuilder:
    """Each method adds a definition, and returns an expression that later rules can use."""

    def __init__(self, functions: list[ToolFunction], *, parallel: bool) -> None:
        self.functions = functions  # those that the reply may call
        self._parallel = parallel
        self._lines: list[str] = []
        self._markers: dict[str, str] = {}
        self._parts: dict[Constraint, str] = {}
        self._part_chars = 0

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

    def part(self, grammar: Constraint) -> str:
        """Match another grammar."""
        self._part_chars += len(grammar.source)  # Definitions repeat, so this can outgrow the body.
        check(
            self._part_chars, limits.CHARS, "characters of grammars", grammar.param, "Shorten them"
        )
        return self.rule(self._parts.setdefault(grammar, f"@part{len(self._parts)}"))

    def json(self, schema: Schema, is_strict: bool) -> str:
        return self.part(json_schema(schema, "tools", strict=is_strict))

    def text_input(self, text: TextInput, embedding: Embedding) -> str:
        """Match the value of a custom tool's input, and the text that closes it."""
        return self.part(structs.replace(text.grammar, embedding=embedding))

    def json_arguments(self, function: ToolFunction) -> str:
        if (text := function.text_input) is None:
            return self.json(function.parameters, function.is_strict)
        opening = dump_json(f'{{{dump_json(text.key)}: "')
        value = self.text_input(text, Embedding(is_json_string=True, end='"'))
        return self.rule(f'{opening} {value} "}}"')

    def constraint(self, start: str) -> Constraint:
        source = "\n".join([f"start: {start}", *self._lines])
        markers = tuple((name, text) for text, name in self._markers.items())
        return Constraint("lark", source, "tools", markers, tuple(self._parts))

    def _define(self, name: str, options: str, expression: str) -> str:
        self._lines.append(f"{name}{options}: {expression}")
        return name

"""Llama 3: `{"name": ..., "parameters": {...}}`, as the whole reply or after `<|python_tag|>`."""

from server.frontend.json_values import dump_json
from server.frontend.parsers import schemas
from server.frontend.parsers.json_calls import call_rule, read_call
from server.frontend.parsers.lark import LarkBuilder, ToolFunction
from server.frontend.parsers.scanner import SPACE, Markers, Parsing, Scanner
from server.frontend.parsers.syntax import ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import Transcript

_TAG = "<|python_tag|>"


class LlamaSyntax(ToolSyntax):
    markers = (_TAG,)
    openers = Markers(_TAG)
    marks_every_call = False

    def read(self, scanner: Scanner, transcript: Transcript, tools: ToolSchemas) -> Parsing[None]:
        known_names = None if (yield from scanner.accept(_TAG)) else tools
        yield from scanner.span(SPACE)
        while True:
            yield from read_call(scanner, transcript, known_names)
            yield from scanner.span(SPACE)
            if (yield from scanner.accept(";")):
                yield from scanner.span(SPACE)
            if not (yield from scanner.sees("{")):
                return
            scanner.start_recording()

    def write(self, name: str, arguments: object) -> str:
        return dump_json({"name": name, "parameters": arguments})

    def opened_calls_rule(self, lark: LarkBuilder) -> str:
        if any(tool.text_input for tool in lark.functions):  # No schema can describe that input.
            return lark.calls(call_rule(lark, "parameters"), '"; "')
        # A JSON answer also starts with a brace. The lexer can separate the two only as schemas.
        calls = (lark.json(_call_schema(tool), tool.is_strict) for tool in lark.functions)
        return lark.calls(lark.rule(*calls), '"; "')

    def calls_rule(self, lark: LarkBuilder) -> str:
        return lark.rule(f"{lark.marker(_TAG)}? {self.opened_calls_rule(lark)}")

    def text_or_calls_rule(self, lark: LarkBuilder) -> str:
        text = lark.terminal(lark.text_without(_TAG) + r" & ~/\s*\{(?s:.*)/")
        return lark.rule(f"{text}?", self.calls_rule(lark))


def _call_schema(function: ToolFunction) -> schemas.Schema:
    parameters = schemas.relocate(function.parameters, "#/properties/parameters")
    properties = {"name": {"const": function.name}, "parameters": parameters}
    call = {"type": "object", "properties": properties, "required": list(properties)}
    return call | {"additionalProperties": False}

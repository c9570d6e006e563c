"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": {...}}]`, or `[TOOL_CALLS]name[ARGS]{...}`."""

import hashlib

from server.frontend.json_values import dump_json
from server.frontend.parsers.json_calls import call_rule, read_arguments, read_call
from server.frontend.parsers.lark import LarkBuilder
from server.frontend.parsers.scanner import SPACE, Markers, Parsing, Scanner
from server.frontend.parsers.syntax import NAME, ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import Transcript

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_CHARS = 9


class MistralSyntax(ToolSyntax):
    """Parses both forms, and writes the one that the chat template uses."""

    markers = (_OPEN, _ID, _ARGUMENTS)
    openers = Markers(_OPEN)

    def __init__(self, template_source: str) -> None:
        self._writes_list = _ARGUMENTS not in template_source

    def read(self, scanner: Scanner, transcript: Transcript, tools: ToolSchemas) -> Parsing[None]:
        yield from scanner.expect(_OPEN)
        yield from scanner.span(SPACE)
        if (yield from scanner.accept("[")):
            yield from _read_list(scanner, transcript)
            return
        name = yield from scanner.word(NAME)
        if (yield from scanner.accept(_ID)):
            yield from scanner.span(NAME)
        yield from scanner.accept(_ARGUMENTS)
        yield from scanner.span(SPACE)
        yield from read_arguments(scanner, transcript, name)

    def write(self, name: str, arguments: object) -> str:
        if self._writes_list:
            return _OPEN + dump_json([{"name": name, "arguments": arguments}])
        return f"{_OPEN}{name}{_ARGUMENTS}{dump_json(arguments)}"

    def opened_calls_rule(self, lark: LarkBuilder) -> str:
        if self._writes_list:
            calls = lark.calls(call_rule(lark), '", "')
            return f'" "? "[" {calls} "]"'
        marker = lark.marker(_ARGUMENTS)
        bodies = (
            f"{dump_json(tool.name)} {marker} {lark.json_arguments(tool)}"
            for tool in lark.functions
        )
        return lark.calls(lark.rule(*bodies), lark.marker(_OPEN))

    def call_id(self, original: str) -> str:
        if len(original) == _ID_CHARS and original.isascii() and original.isalnum():
            return original
        return hashlib.sha256(original.encode()).hexdigest()[:_ID_CHARS]


def _read_list(scanner: Scanner, transcript: Transcript) -> Parsing[None]:
    while True:
        yield from scanner.span(SPACE)
        yield from read_call(scanner, transcript)
        yield from scanner.span(SPACE)
        if not (yield from scanner.accept(",")):
            break
        scanner.start_recording()
    yield from scanner.accept("]")

"""Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from server.frontend.json_values import dump_json
from server.frontend.parsers.json_calls import call_rule, read_call
from server.frontend.parsers.lark import LarkBuilder
from server.frontend.parsers.scanner import SPACE, Markers, Parsing, Scanner
from server.frontend.parsers.syntax import ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import Transcript

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class HermesSyntax(ToolSyntax):
    markers = (_OPEN, _CLOSE)
    openers = Markers(_OPEN)

    def read(self, scanner: Scanner, transcript: Transcript, tools: ToolSchemas) -> Parsing[None]:
        yield from scanner.expect(_OPEN)
        yield from scanner.span(SPACE)
        while True:
            yield from read_call(scanner, transcript)
            yield from scanner.span(SPACE)
            if not (yield from scanner.sees("{")):
                break
            scanner.start_recording()
        yield from scanner.accept(_CLOSE, or_cut_short=True)

    def write(self, name: str, arguments: object) -> str:
        call = dump_json({"name": name, "arguments": arguments})
        return f"{_OPEN}\n{call}\n{_CLOSE}"

    def opened_calls_rule(self, lark: LarkBuilder) -> str:
        call = lark.rule(rf'"\n" {call_rule(lark)} "\n" {lark.marker(_CLOSE)}')
        return lark.calls(call, rf'"\n" {lark.marker(_OPEN)}')

"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=key>value</parameter>...`.

Strings are written without quotes, so only the function's schema can tell `1` from `"1"`.
"""

import re
from collections.abc import Mapping
from io import StringIO

from server.frontend.errors import InvalidRequestError
from server.frontend.json_values import dump_json, is_json
from server.frontend.parsers import schemas
from server.frontend.parsers.lark import LarkBuilder, ToolFunction
from server.frontend.parsers.scanner import SPACE, Markers, MismatchError, Parsing, Scanner, Sink
from server.frontend.parsers.syntax import NAME, ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import Transcript

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"

_KEY = re.compile(r"[^>\n]*")
# The models sometimes leave out a value's closing tag.
_VALUE_ENDS = Markers(
    _END_PARAMETER, *(f"\n{tag}" for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
# The type of a JSON value, by its first character.
_JSON_TYPES = {"{": "object", "[": "array", '"': "string", "n": "null"}
_JSON_TYPES |= {"t": "boolean", "f": "boolean"}


class QwenXmlSyntax(ToolSyntax):
    markers = (_OPEN, _CLOSE)
    openers = Markers(_OPEN, _FUNCTION)

    def read(self, scanner: Scanner, transcript: Transcript, tools: ToolSchemas) -> Parsing[None]:
        is_marked = yield from scanner.accept(_OPEN)  # Qwen3-Coder often omits it.
        yield from scanner.span(SPACE)
        while True:
            yield from scanner.expect(_FUNCTION)
            name = yield from scanner.word(NAME)
            yield from scanner.expect(">")
            if not is_marked and name not in tools:
                raise MismatchError
            transcript.start_call(name)
            yield from _read_parameters(scanner, transcript.arguments, tools.get(name, {}))
            transcript.end_call()
            yield from scanner.span(SPACE)
            if not (yield from scanner.sees(_FUNCTION)):
                break
        yield from scanner.accept(_CLOSE, or_cut_short=True)

    def write(self, name: str, arguments: object) -> str:
        lines = [_OPEN, f"{_FUNCTION}{name}>"]
        for key, value in arguments.items() if isinstance(arguments, Mapping) else ():
            text = value if isinstance(value, str) else dump_json(value)
            lines += [f"{_PARAMETER}{key}>", text, _END_PARAMETER]
        return "\n".join([*lines, _END_FUNCTION, _CLOSE])

    def opened_calls_rule(self, lark: LarkBuilder) -> str:
        bare = lark.text_without(_END_PARAMETER, _PARAMETER, _END_FUNCTION)
        text = lark.up_to(bare, f"\n{_END_PARAMETER}")
        bodies = (_function_rule(lark, function, text) for function in lark.functions)
        call = lark.rule(rf'{lark.rule(*bodies)} "\n" {lark.marker(_CLOSE)}')
        return lark.calls(call, rf'"\n" {lark.marker(_OPEN)}')


def _function_rule(lark: LarkBuilder, function: ToolFunction, text: str) -> str:
    """Return a function's rule. `text` matches an unquoted string and its closing tag."""
    root = function.parameters
    schema, required = schemas.resolve(root, root), schemas.required(root)
    if function.is_strict and any(key in schema for key in schemas.COMBINATORS):
        raise InvalidRequestError(
            "tools",
            f"This model's calls cannot be held to anyOf, oneOf or allOf at the top of the "
            f"parameters of {function.name}. List them as properties.",
        )
    definitions = {"$defs": {"root": schemas.relocate(root, "#/$defs/root")}}
    end, parts = dump_json(f"\n{_END_PARAMETER}"), [dump_json(f"\n{_FUNCTION}{function.name}>")]
    for key, value in schemas.properties(root).items():
        rule = text
        if isinstance(value, Mapping) and not schemas.value_kind(value, root).is_free_text:
            choices = value.get("enum") if value.get("type") == "string" else None
            if isinstance(choices, list) and choices and all(map(_survives_unquoted, choices)):
                rule = lark.rule(*(dump_json(f"{choice}\n{_END_PARAMETER}") for choice in choices))
            else:
                relocated = schemas.relocate(value, "#/$defs/root")
                standalone = {**relocated, **definitions} if relocated != value else relocated
                rule = f"{lark.json(standalone, function.is_strict)} {end}"
        opening = dump_json(f"\n{_PARAMETER}{key}>\n")
        parts.append(f"({opening} {rule})" + "?" * (key not in required))
    if "properties" not in schema and schema.get("additionalProperties") is not False:
        parts.append(rf"(/\n{_PARAMETER}[^>\n]+>\n/ {text})*")
    return " ".join([*parts, dump_json(f"\n{_END_FUNCTION}")])


def _survives_unquoted(value: object) -> bool:
    """Return whether `value` parses back as the same string when it is written unquoted."""
    return isinstance(value, str) and value.isprintable() and not set(value) & set('<"')


def _read_parameters(scanner: Scanner, sink: Sink, parameters: schemas.Schema) -> Parsing[None]:
    properties, comma = schemas.properties(parameters), ""
    sink("{")
    yield from scanner.span(SPACE)
    while (yield from scanner.accept(_PARAMETER)):
        key = yield from scanner.word(_KEY)
        yield from scanner.expect(">")
        sink(f"{comma}{dump_json(key)}: ")
        yield from _read_value(scanner, sink, schemas.value_kind(properties.get(key), parameters))
        yield from scanner.span(SPACE)
        comma = ", "
    if not (yield from scanner.accept(_END_FUNCTION)) and not (yield from scanner.sees(_CLOSE)):
        raise MismatchError
    sink("}")


def _read_value(scanner: Scanner, sink: Sink, kind: schemas.ValueKind) -> Parsing[None]:
    yield from scanner.accept("\n")
    may_be_null = "null" in kind.types and (
        (yield from scanner.sees("null")) or (yield from scanner.sees("None"))
    )
    if kind.is_free_text and not may_be_null:
        sink('"')
        end = yield from scanner.until(_VALUE_ENDS, lambda text: sink(dump_json(text)[1:-1]))
        sink('"' if end else "")
    else:
        value = StringIO()
        if end := (yield from scanner.until(_VALUE_ENDS, value.write)):
            sink(_to_json_value(value.getvalue(), kind))
    if end is None:
        raise MismatchError
    if end.endswith(_END_PARAMETER):
        yield from scanner.expect(end)


def _to_json_value(text: str, kind: schemas.ValueKind) -> str:
    """Convert a value to JSON: a string, unless it parses as one of its schema's types."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    if not is_json(source):
        return dump_json(text)
    fits = "string" not in kind.types or _JSON_TYPES.get(source[0], "number") in kind.types
    return source if fits else dump_json(text)

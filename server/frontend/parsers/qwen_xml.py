"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=key>value</parameter>...`.

Strings are written without quotes, so only the function's schema can tell `1` from `"1"`.
"""

import re
from collections.abc import Container, Mapping
from io import StringIO

from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Embedding
from server.frontend.json_values import COMBINATORS, dump_json, is_json
from server.frontend.parsers import schemas
from server.frontend.parsers.lark import LarkBuilder, ToolFunction
from server.frontend.parsers.python_literals import python_to_json
from server.frontend.parsers.scanner import SPACE, Markers, MismatchError, Parsing, Scanner, Sink
from server.frontend.parsers.syntax import NAME, ToolSchemas, ToolSyntax
from server.frontend.parsers.transcript import Transcript

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"

_KEY = re.compile(r"[^>\n]*")
# These two are bounded, because the scanner reads them again while it looks ahead.
_NEXT_KEY, _GAP = re.compile(r"[^>\n]{0,256}"), re.compile(r"[ \t\r\n]{0,32}")
# The models sometimes leave out a value's closing tag.
_VALUE_ENDS = Markers(
    _END_PARAMETER, *(f"\n{tag}" for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
)
# A closing tag is part of a value, unless one of these tags or the end of the reply follows it.
_NEXT_TAGS = {
    _END_PARAMETER: (_PARAMETER, _END_FUNCTION, _CLOSE),
    _END_FUNCTION: (_CLOSE, _FUNCTION, _OPEN),
}
# In a grammar: a newline and a value, which holds nothing that the parser could take for its end.
_BARE_VALUE = (
    r"/\n(?s:.*)/ & ~/(?s:.*)(\n(<parameter=|<\/function>)"
    r"|<\/parameter>[ \t\r\n]*(<parameter=|<\/function>|<\/tool_call>))(?s:.*)/"
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
# The type of a JSON value, by its first character.
_JSON_TYPES = {"{": "object", "[": "array", '"': "string", "n": "null"}
_JSON_TYPES |= {"t": "boolean", "f": "boolean"}
_CONTAINER_TYPES = {"{": "object", "[": "array", "(": "array"}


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
        text = lark.up_to(lark.terminal(_BARE_VALUE), f"\n{_END_PARAMETER}")
        bodies = (_function_rule(lark, function, text) for function in lark.functions)
        call = lark.rule(rf'{lark.rule(*bodies)} "\n" {lark.marker(_CLOSE)}')
        return lark.calls(call, rf'"\n" {lark.marker(_OPEN)}')


def _function_rule(lark: LarkBuilder, function: ToolFunction, text: str) -> str:
    """Return a function's rule. `text` matches a newline, an unquoted string and its end tag."""
    start, end = dump_json(f"\n{_FUNCTION}{function.name}>"), dump_json(f"\n{_END_FUNCTION}")
    if (text_input := function.text_input) is None:
        return " ".join([start, *_parameter_rules(lark, function, text), end])
    opening = dump_json(f"\n{_PARAMETER}{text_input.key}>\n")
    value = lark.text_input(text_input, Embedding(is_json_string=False, end=f"\n{_END_PARAMETER}"))
    return f"{start} {opening} {value} {end}"


def _parameter_rules(lark: LarkBuilder, function: ToolFunction, text: str) -> list[str]:
    root = function.parameters
    schema, required = schemas.resolve(root, root), schemas.required(root)
    if function.is_strict and any(key in schema for key in COMBINATORS):
        raise InvalidRequestError(
            "tools",
            f"This model's calls cannot be held to anyOf, oneOf or allOf at the top of the "
            f"parameters of {function.name}. List them as properties.",
        )
    definitions = {"$defs": {"root": schemas.relocate(root, "#/$defs/root")}}
    end, rules = dump_json(f"\n{_END_PARAMETER}"), []
    for key, value in schemas.all_properties(root).items():
        rule, opening = text, f"\n{_PARAMETER}{key}>"
        if isinstance(value, Mapping) and not schemas.value_kind(value, root).is_free_text:
            opening += "\n"
            choices = value.get("enum") if value.get("type") == "string" else None
            if isinstance(choices, list) and choices and all(map(_survives_unquoted, choices)):
                rule = lark.rule(*(dump_json(f"{choice}\n{_END_PARAMETER}") for choice in choices))
            else:
                relocated = schemas.relocate(value, "#/$defs/root")
                standalone = {**relocated, **definitions} if relocated != value else relocated
                rule = f"{lark.json(standalone, function.is_strict)} {end}"
        rules.append(f"({dump_json(opening)} {rule})" + "?" * (key not in required))
    if not rules and "properties" not in schema and schema.get("additionalProperties") is not False:
        rules.append(rf"(/\n{_PARAMETER}[^>\n]+>/ {text})*")
    return rules


def _survives_unquoted(value: object) -> bool:
    """Return whether `value` parses back as the same string when it is written unquoted."""
    return isinstance(value, str) and value.isprintable() and not set(value) & set('<"')


def _read_parameters(scanner: Scanner, sink: Sink, parameters: schemas.Schema) -> Parsing[None]:
    properties, required = schemas.all_properties(parameters), schemas.required(parameters)
    unwritten_keys = set(properties) if properties else None
    comma = ""
    sink("{")
    yield from scanner.span(SPACE)
    while (yield from scanner.accept(_PARAMETER)):
        key = yield from scanner.word(_KEY)
        yield from scanner.expect(">")
        if unwritten_keys:
            unwritten_keys.discard(key)
        schema = properties.get(key, parameters.get("additionalProperties"))
        kind, label = schemas.value_kind(schema, parameters), f"{comma}{dump_json(key)}: "
        if kind.is_free_text and not ("null" in kind.types and (yield from _sees_null(scanner))):
            sink(f'{label}"')
            yield from _read_value(
                scanner, lambda text: sink(dump_json(text)[1:-1]), unwritten_keys
            )
            sink('"')
            comma = ", "
        else:
            text = StringIO()
            yield from _read_value(scanner, text.write, unwritten_keys)
            if value := _to_json_value(text.getvalue(), kind, is_required=key in required):
                sink(label + value)
                comma = ", "
        yield from scanner.span(SPACE)
    if not (yield from scanner.accept(_END_FUNCTION)) and not (yield from scanner.sees(_CLOSE)):
        raise MismatchError
    sink("}")


def _sees_null(scanner: Scanner) -> Parsing[bool]:
    offset = int((yield from scanner.sees("\n")))
    return (yield from scanner.sees("null", offset=offset)) or (
        yield from scanner.sees("None", offset=offset)
    )


def _read_value(scanner: Scanner, sink: Sink, next_keys: Container[str] | None) -> Parsing[None]:
    """Consume a value and its closing tag. `next_keys` may follow it; None allows any key."""
    for tag in (f"\n{_PARAMETER}", f"\n{_END_FUNCTION}"):  # The value may be empty and unclosed.
        if (yield from scanner.sees(tag)) and (yield from _ends_value(scanner, tag, next_keys)):
            return
    yield from scanner.accept("\n")
    while tag := (yield from scanner.until(_VALUE_ENDS, sink)) or "":
        if (yield from _ends_value(scanner, tag, next_keys)):
            if tag.endswith(_END_PARAMETER):
                yield from scanner.expect(tag)
            return
        yield from scanner.expect(tag)
        sink(tag)
    raise MismatchError


def _ends_value(scanner: Scanner, tag: str, next_keys: Container[str] | None) -> Parsing[bool]:
    """Look past `tag`, which comes next, to tell the end of a value from a part of it."""
    if tag.endswith(_PARAMETER):
        return next_keys is None or (yield from scanner.peek_run(_NEXT_KEY, len(tag))) in next_keys
    next_tag, offset = yield from _peek_tag(scanner, _NEXT_TAGS[tag.lstrip()], len(tag))
    if next_tag == _CLOSE and tag.endswith(_END_PARAMETER):  # `</function>` may be missing.
        next_tag, _ = yield from _peek_tag(scanner, (_OPEN, _FUNCTION), offset)
    return next_tag is not None


def _peek_tag(
    scanner: Scanner, tags: tuple[str, ...], offset: int
) -> Parsing[tuple[str | None, int]]:
    """Return which tag follows the whitespace at `offset`, and the offset after that tag.

    At the end of the reply, a tag that is cut short or absent counts too.
    """
    offset += len((yield from scanner.peek_run(_GAP, offset)))
    for tag in tags:
        if (yield from scanner.sees(tag, offset=offset, or_cut_short=True)):
            return tag, offset + len(tag)
    return None, offset


def _to_json_value(text: str, kind: schemas.ValueKind, *, is_required: bool) -> str | None:
    """Convert a value to JSON: a string, unless it parses as one of its schema's types.

    Return None to leave out an optional parameter that is empty and cannot be a string or null.
    """
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    if not source and kind.types and "string" not in kind.types:
        if "null" in kind.types:
            return "null"
        if not is_required:
            return None
        return "[]" if "array" in kind.types else "{}" if "object" in kind.types else '""'
    if not is_json(source):
        if _CONTAINER_TYPES.get(source[:1]) in kind.types and (literal := python_to_json(source)):
            return literal
        return dump_json(text)
    fits = "string" not in kind.types or _JSON_TYPES.get(source[0], "number") in kind.types
    return source if fits else dump_json(text)

"""Parses tool calls that are written as JSON, for the Hermes, Llama and Mistral syntaxes."""

import re
from collections.abc import Container
from io import StringIO

import msgspec

from server.frontend import limits
from server.frontend.json_values import dump_json, is_json
from server.frontend.parsers.lark import LarkBuilder
from server.frontend.parsers.scanner import SPACE, MismatchError, Parsing, Scanner, Sink, discard
from server.frontend.parsers.transcript import Transcript

ARGUMENT_KEYS = ("arguments", "parameters")  # Models of every family use both.
CALL_KEYS = ("name", "type", *ARGUMENT_KEYS)

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_SCALAR = re.compile(r"[-+.0-9Ea-z]*")
_BETWEEN_STRINGS = re.compile(r"[-+.0-9Ea-z,: \t\r\n]*")


def read_call(
    scanner: Scanner, transcript: Transcript, known_names: Container[str] | None = None
) -> Parsing[None]:
    """Parse `{"name": ..., "arguments": {...}}`, with its keys in any order.

    Pass `known_names` if no marker introduced the call. The object then counts as a call only if it
    has arguments and one of those names.
    """
    name = arguments = None
    is_reported = False
    yield from scanner.expect("{")
    while True:
        yield from scanner.span(SPACE)
        key = _decode_string((yield from _read_value(scanner)))
        if known_names is not None and key not in CALL_KEYS and not is_reported:
            raise MismatchError
        yield from scanner.span(SPACE)
        yield from scanner.expect(":")
        yield from scanner.span(SPACE)
        if is_reported or key not in ("name", *ARGUMENT_KEYS):
            yield from _read_value(scanner)
        elif key == "name":
            name = _decode_string((yield from _read_value(scanner)))
            if not name or (known_names is not None and name not in known_names):
                raise MismatchError
        elif name is not None and (yield from scanner.sees("{")):
            yield from read_arguments(scanner, transcript, name)
            is_reported = True
        else:
            arguments = _as_object((yield from _read_value(scanner)))
        if name is not None and arguments is not None and not is_reported:
            _report_call(transcript, name, arguments)
            is_reported = True
        yield from scanner.span(SPACE)
        if not (yield from scanner.accept(",")):
            break
    is_closed = yield from scanner.accept("}")  # Small models often omit this brace.
    if not is_reported:
        if name is None or known_names is not None or not is_closed:
            raise MismatchError
        _report_call(transcript, name, "{}")


def read_arguments(scanner: Scanner, transcript: Transcript, name: str) -> Parsing[None]:
    """Stream the JSON object that comes next as the arguments of a call to `name`."""
    if not (yield from scanner.sees("{")):
        raise MismatchError
    transcript.start_call(name)
    yield from _read_value(scanner, transcript.arguments)
    transcript.end_call()


def call_rule(lark: LarkBuilder, arguments_key: str = "arguments") -> str:
    """Return the rule for what `read_call` parses, spaced as the chat templates write it."""
    bodies = [
        dump_json(f'{{"name": "{function.name}", "{arguments_key}": ')
        + f' {lark.json_arguments(function)} "}}"'
        for function in lark.functions
    ]
    return lark.rule(*bodies)


def _report_call(transcript: Transcript, name: str, arguments: str) -> None:
    transcript.start_call(name)
    transcript.arguments(arguments)
    transcript.end_call()


def _read_value(scanner: Scanner, sink: Sink = discard) -> Parsing[str]:
    """Parse one JSON value and return its source."""
    value, depth = StringIO(), 0

    def keep(text: str) -> None:
        value.write(text)
        sink(text)

    while True:
        yield from scanner.span(_BETWEEN_STRINGS if depth else _SCALAR, keep)
        char = yield from scanner.peek()
        if not depth and value.tell():
            return _validated(value.getvalue())
        if char == '"':
            yield from _read_string(scanner, keep)
        elif char in ("{", "[") and depth < limits.JSON_DEPTH:
            keep((yield from scanner.take()))
            depth += 1
        elif char in ("}", "]") and depth > 1:
            keep((yield from scanner.take()))
            depth -= 1
        elif char in ("}", "]") and depth:
            # Validate before the last bracket is sent, so that a broken value looks unfinished.
            text = _validated(value.getvalue() + (yield from scanner.take()))
            sink(char)
            return text
        else:
            raise MismatchError
        if not depth:
            return _validated(value.getvalue())


def _read_string(scanner: Scanner, sink: Sink) -> Parsing[None]:
    sink((yield from scanner.take()))
    while True:
        yield from scanner.span(_IN_STRING, sink)
        if (yield from scanner.accept('"')):
            sink('"')
            return
        yield from scanner.expect("\\")
        sink("\\" + (yield from scanner.take()))


def _validated(source: str) -> str:
    if not is_json(source):
        raise MismatchError
    return source


def _decode_string(source: str) -> str:
    try:
        return msgspec.json.decode(source, type=str)
    except msgspec.DecodeError:
        raise MismatchError from None


def _as_object(source: str) -> str:
    """Unwrap arguments that are quoted as a string, as models trained on OpenAI's replies do."""
    if source.startswith('"'):
        source = _validated(_decode_string(source).strip() or "{}")
    if source == "null":
        return "{}"
    if not source.startswith("{"):
        raise MismatchError
    return source

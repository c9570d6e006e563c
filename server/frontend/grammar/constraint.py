"""Describes the format that a reply must follow, independently of any protocol."""

import json
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from server.frontend.errors import InvalidRequestError


class Embedding(Struct, frozen=True):
    """How the text that a Lark grammar or a regex describes is written inside a tool call."""

    is_json_string: bool  # If true, the text is written with JSON's escapes.
    end: str  # closes the text


class Constraint(Struct, frozen=True):
    """A grammar's source. The frontend refuses one that is invalid or exceeds the limits."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    source: str
    param: str  # the key to name in an error
    # Extra Lark rules, as (name, text). Each matches the special token with that text, or the
    # plain text if the vocabulary has no such token.
    markers: tuple[tuple[str, str], ...] = ()
    parts: tuple["Constraint", ...] = ()  # A Lark source refers to these as @part0, @part1...
    embedding: Embedding | None = None
    is_strict: bool = True  # If false, a schema's keywords that cannot be enforced are skipped.
    # If set, the reply is unconstrained up to this marker, which whitespace may follow.
    reasoning_end: str | None = None
    # If set, reasoning is optional and opens with this marker. If not, the prompt has opened it.
    reasoning_start: str | None = None

    @property
    def num_chars(self) -> int:
        return len(self.source) + sum(part.num_chars for part in self.parts)


def json_schema(
    schema: str | Mapping[str, object], param: str, *, strict: bool = True
) -> Constraint:
    """Make a constraint from a schema, given as an object or as JSON text."""
    source = schema if isinstance(schema, str) else _encode(schema, param)
    return Constraint("json_schema", source, param, is_strict=strict)


def json_object(param: str) -> Constraint:
    return json_schema({"type": "object"}, param)


def _encode(schema: Mapping[str, object], param: str) -> str:
    try:
        return json.dumps(schema, separators=(",", ":"))
    except RecursionError:
        raise InvalidRequestError(param, f"The schema in {param} is nested too deeply.") from None

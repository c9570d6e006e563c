"""Describes the format that a reply must follow, independently of any protocol."""

import json
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from server.frontend.errors import InvalidRequestError

# The whitespace allowed between JSON tokens: one space, or a newline and an indent. Without a
# bound, a small model that is denied its preferred token writes whitespace until its limit.
JSON_WHITESPACE = r" |\n[ \t]{0,20}"


class Constraint(Struct, frozen=True):
    """A grammar's source. The frontend refuses one that is invalid or exceeds the limits."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    source: str
    param: str  # the key to name in an error
    # Extra Lark rules, as (name, text). Each matches the special token with that text, or the
    # plain text if the vocabulary has no such token.
    markers: tuple[tuple[str, str], ...] = ()
    # If set, the reply is unconstrained up to this marker, which whitespace may follow.
    reasoning_end: str | None = None
    # If set, reasoning is optional and opens with this marker. If not, the prompt has opened it.
    reasoning_start: str | None = None


def json_schema(schema: str | Mapping[str, object], param: str) -> Constraint:
    """Make a constraint from a schema, given as an object or as JSON text."""
    source = schema if isinstance(schema, str) else _encode(schema, param)
    return Constraint("json_schema", source, param)


def json_object(param: str) -> Constraint:
    return json_schema({"type": "object"}, param)


def lark_json(schema: Mapping[str, object], param: str, *, lenient: bool = False) -> str:
    """Convert `schema` to a Lark expression. `lenient` skips keywords that we cannot enforce."""
    options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + _encode({**schema, "x-guidance": options}, param)


def _encode(schema: Mapping[str, object], param: str) -> str:
    try:
        return json.dumps(schema, separators=(",", ":"))
    except RecursionError:
        raise InvalidRequestError(param, f"The schema in {param} is nested too deeply.") from None

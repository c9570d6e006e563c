"""Parses a JSON body for `Body.from_json`, and explains in one line what is wrong with it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.http.bodies.decoding import decode

_Model = TypeVar("_Model", bound=BaseModel)

_SCAN_BYTES = 2**16


def parse_body(body: bytes, schema: type[_Model]) -> _Model:
    if len(body) > limits.JSON_OBJECTS:
        check_value_counts(body)
    try:
        # The `json` module accepts NaN and lone surrogates, which no later step can handle.
        content = decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(None, f"The body is not valid JSON: {error}") from None
    try:
        return schema.model_validate(content, from_attributes=True)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), content) from None
    except RecursionError:
        raise InvalidRequestError(None, "The body is nested too deeply.") from None


def check_value_counts(body: bytes) -> None:
    """Refuse a body with too many values, by counting its punctuation.

    This must precede the parse, which makes `[],` twenty times larger.
    """
    commas = brackets = quotes = 0
    escape = b""  # a backslash that ended the previous piece
    for start in range(0, len(body), _SCAN_BYTES):
        piece = (escape + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside_strings.count(b",")
        brackets += outside_strings.count(b"[") + outside_strings.count(b"{")
        limits.check(commas + 1, limits.JSON_VALUES, "JSON values", None)
        what = "JSON strings, keys, arrays and objects"
        limits.check(brackets + quotes // 2, limits.JSON_OBJECTS, what, None)


def _explain(errors: Sequence[Mapping[str, Any]], content: object) -> InvalidRequestError:
    if not isinstance(content, dict):
        return InvalidRequestError(None, "The body must be a JSON object.")
    # A union fails once for each of its members. The client meant the one that got furthest.
    error = max(
        errors, key=lambda error: (len(_path(error, content)), not error["type"].endswith("_type"))
    )
    path, message = _path(error, content), error["msg"]
    if error["type"] == "literal_error":  # Each member of a union lists only its own values.
        literals = (other for other in errors if other["type"] == "literal_error")
        values = (other["ctx"]["expected"] for other in literals if _path(other, content) == path)
        message = f"Input should be {' or '.join(dict.fromkeys(values))}"
    param = "".join(path).removeprefix(".") or None
    return InvalidRequestError(param, f"{param}: {message}." if param else f"{message}.")


def _path(error: Mapping[str, Any], content: Any) -> list[str]:
    """Locate an error in the body, skipping the names that pydantic gives to union members."""
    path = []
    for step in error["loc"]:
        if isinstance(content, list) and isinstance(step, int):
            path.append(f"[{step}]")
        elif isinstance(content, dict) and step in content:
            path.append(f".{step[:100]}")
        else:
            continue
        content = content[step]
    if error["type"] == "missing" and content is not None:  # A null key is on the path already.
        path.append(f".{error['loc'][-1]}")
    elif error["type"] == "refused" and error["ctx"]["key"] is not None:
        path.append(f".{error['ctx']['key']}")
    return path

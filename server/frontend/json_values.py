"""Small JSON helpers that the parsers, the grammars and the protocols share."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

COMBINATORS = ("anyOf", "oneOf", "allOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = (*COMBINATORS, "items", "prefixItems", "additionalItems", "additionalProperties")


def dump_json(value: object) -> str:
    """Write JSON as chat templates do. The JSON of a string is also a valid Lark literal."""
    return json.dumps(value, ensure_ascii=False)


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # Raw validates without building objects.
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def json_depth(value: object) -> int:
    """Return how deeply arrays and objects nest in `value`, without recursing."""
    level, depth = [value], 0
    while containers := [node for node in level if isinstance(node, dict | list)]:
        groups = (node.values() if isinstance(node, dict) else node for node in containers)
        level, depth = [child for group in groups for child in group], depth + 1
    return depth


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Yield a JSON schema, and each schema inside it that a grammar can enforce."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from subschemas([*value.values()])
            elif key in _INNER_SCHEMAS:
                yield from subschemas(value)

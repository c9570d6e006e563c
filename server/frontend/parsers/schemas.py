"""Inspects and rewrites tools' JSON schemas, which clients may send malformed in any way."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from server.frontend.json_values import COMBINATORS, subschemas

Schema = Mapping[str, Any]

_MAX_BRANCHES = 256  # also ends a cycle of references
_STRING_KEYWORDS = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "not"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


class ValueKind(Struct):
    types: set[str]  # Empty if the schema does not say. An integer is a "number".
    is_free_text: bool  # accepts every string, and no other value except perhaps null


def resolve(schema: object, root: Schema) -> Schema:
    """Follow a `$ref` within `root`, by one step."""
    if not isinstance(schema, Mapping):
        return {}
    if not isinstance(reference := schema.get("$ref"), str):
        return schema
    target: Any = root
    for step in reference.split("/", _MAX_BRANCHES)[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else {}


def properties(parameters: Schema) -> Schema:
    found = resolve(parameters, parameters).get("properties")
    return found if isinstance(found, Mapping) else {}


def all_properties(parameters: Schema) -> Schema:
    """Collect the properties of all branches. A key in several has any one of their schemas."""
    found: dict[str, list[object]] = {}
    for branch in _branches(parameters, parameters):
        if isinstance(listed := branch.get("properties"), Mapping):
            for key, schema in listed.items():
                found.setdefault(key, []).append(schema)
    return {
        key: {"anyOf": choices} if choices[1:] else choices[0] for key, choices in found.items()
    }


def required(parameters: Schema) -> set[str]:
    keys = resolve(parameters, parameters).get("required")
    return {key for key in keys if isinstance(key, str)} if isinstance(keys, list) else set()


def close_objects(parameters: Schema | None) -> Schema:
    """Return `parameters` as an object schema in which no object allows unlisted keys.

    A small model that is allowed to add keys never stops adding them.
    """
    schema = {"type": "object", **(parameters or {"properties": {}})}
    inner = copy.deepcopy(schema)
    parts = list(subschemas(inner))
    # Where several schemas describe one object, none of them lists all its keys.
    if not any(map(_is_composed, parts)):
        schema = inner
        for part in parts:
            if part.get("properties"):  # An object that lists none is a free-form mapping.
                _close(part)
    _close(schema)
    return schema


def _close(schema: dict[str, Any]) -> None:
    is_open = any(key in schema for key in (*COMBINATORS, "$ref", "patternProperties"))
    if "properties" in schema and not is_open and required(schema) <= properties(schema).keys():
        schema.setdefault("additionalProperties", False)


def _is_composed(schema: Schema) -> bool:
    joined = sum(key in schema for key in ("$ref", *COMBINATORS))
    has_own_keys = "properties" in schema or "required" in schema
    return joined + has_own_keys > 1 or len(_first_few(schema.get("allOf"))) > 1


def relocate(schema: Schema, pointer: str) -> Schema:
    """Rewrite a root schema's references, so that it can sit at `pointer` in another schema."""
    rebased = _rebase_references(schema, pointer)
    return {key: item for key, item in rebased.items() if key not in ("$id", "$schema")}


def _rebase_references(value: Any, pointer: str) -> Any:
    if isinstance(value, list):
        return [_rebase_references(item, pointer) for item in value]
    if not isinstance(value, Mapping):
        return value
    result = {key: _rebase_references(item, pointer) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target[:2] in ("#", "#/"):
        result["$ref"] = pointer + target[1:]
    return result


def value_kind(schema: object, root: Schema) -> ValueKind:
    types: set[str] = set()
    is_limited = False
    for branch in _branches(schema, root):
        is_limited |= any(key in branch for key in _STRING_KEYWORDS)
        types.update(name for name in _first_few(branch.get("type", [])) if isinstance(name, str))
        values = [branch["const"]] if "const" in branch else _first_few(branch.get("enum", []))
        types.update(_TYPES[type(value)] for value in values if type(value) in _TYPES)
    types = {"number" if name == "integer" else name for name in types}
    return ValueKind(types, types - {"null"} == {"string"} and not is_limited)


def _branches(schema: object, root: Schema) -> Iterator[Schema]:
    """Yield a schema, and those that it combines or refers to, in the order they are written."""
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return
        if isinstance(branch := pending.pop(), Mapping):
            yield branch
            inner = [item for key in COMBINATORS for item in _first_few(branch.get(key, []))]
            pending += reversed([resolve(branch, root), *inner] if "$ref" in branch else inner)


def _first_few(value: object) -> list[object]:
    return value[:_MAX_BRANCHES] if isinstance(value, list) else [value]

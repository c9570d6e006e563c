"""Relaxes a JSON schema that is not strict, for `translate`.

llguidance's lenient mode skips the keywords and formats that it does not know. It still refuses a
known keyword whose value it cannot enforce, such as a pattern that looks ahead.
"""

import json
from functools import cache
from typing import Any

from llguidance import LLMatcher

from server.frontend.json_values import subschemas

LENIENT_OPTIONS = {"lenient": True, "coerce_one_of": True}

# The keywords that can fail because of their own value, and the type that each applies to
_KEYWORD_TYPES = {
    "pattern": "string",
    **dict.fromkeys(("multipleOf", "minimum", "maximum"), "number"),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), "number"),
}


def remove_unenforceable(root: dict[str, Any]) -> None:
    """Remove, in place, each keyword that would make llguidance refuse the schema."""
    schemas = list(subschemas(root))
    local_ids = {"", *(str(schema["$id"]) for schema in schemas if "$id" in schema)}
    for schema in schemas:
        for key, kind in _KEYWORD_TYPES.items():
            if key in schema and not _compiles(json.dumps({"type": kind, key: schema[key]})):
                del schema[key]
        if isinstance(target := schema.get("$ref"), str) and target.split("#")[0] not in local_ids:
            del schema["$ref"]
        _relax_object(schema)


def _relax_object(schema: dict[str, Any]) -> None:
    if isinstance(patterns := schema.get("patternProperties"), dict) and not _compiles(
        json.dumps({"type": "object", "patternProperties": {key: {} for key in patterns}})
    ):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)  # It would now forbid the patterns' keys.
    # Lenient mode miscounts when a listed property is optional, and then rejects valid objects.
    if not _properties_are_required(schema):
        schema.pop("minProperties", None)
        schema.pop("maxProperties", None)


def _properties_are_required(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required")
    names = (
        {name for name in required if isinstance(name, str)} if isinstance(required, list) else ()
    )
    return not isinstance(listed, dict) or all(key in names for key in listed)


@cache
def _compiles(schema: str) -> bool:
    grammar = json.dumps({"grammars": [{"json_schema": json.loads(schema)}]})
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error

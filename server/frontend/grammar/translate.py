"""Translates a constraint into llguidance's grammar format."""

import json
import re
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.embedding import embed
from server.frontend.grammar.lenient import LENIENT_OPTIONS, remove_unenforceable
from server.frontend.json_values import dump_json, json_depth

# The whitespace allowed between JSON tokens: one space, or a newline and an indent. Without a
# bound, a small model that is denied its preferred token writes whitespace until its limit.
_JSON_WHITESPACE = r" |\n[ \t]{0,20}"

_GBNF_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|(?:#.*|\s)+\|?|[\w-]+|\.')
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")


def translate(constraint: Constraint, tokenizer: LLTokenizer) -> str:
    """Return the grammar as JSON text. Raise `ValueError` if the source is malformed."""
    reply = _reply_grammar(constraint, tokenizer)
    parts = [
        {"name": f"part{number}", **_reply_grammar(part, tokenizer)}
        for number, part in enumerate(constraint.parts)
    ]
    if (end := constraint.reasoning_end) is None:
        return json.dumps({"grammars": [reply, *parts]})
    # Accept the marker as one token or as plain text, because the reply parser accepts both.
    lark = f"spelled[lazy]: ANY {dump_json(end)}\nANY: /(?s:.*)/\nGAP: /[ \\n]{{1,4}}/\n"
    token = _special_token(end, tokenizer)
    lark += f"reasoning: spelled | ANY? {token}\n" if token else "reasoning: spelled\n"
    if (start := constraint.reasoning_start) is None:
        lark += "start: reasoning GAP? @reply"
    else:
        lark += f"start: ({_marker(start, tokenizer)} reasoning GAP?)? @reply"
    return json.dumps({"grammars": [{"lark_grammar": lark}, {"name": "reply", **reply}, *parts]})


def _reply_grammar(constraint: Constraint, tokenizer: LLTokenizer) -> dict[str, object]:
    source = constraint.source
    match constraint.kind:
        case "json_schema":
            return {"json_schema": _parse_schema(source, is_strict=constraint.is_strict)}
        case "regex":
            lark = f"start: /{regex_to_lark(source, 'dw')}/"
        case "ebnf":
            lark = gbnf_to_lark(_normalize_gbnf(source))
        case "lark":
            rules = (f"{name}: {_marker(text, tokenizer)}" for name, text in constraint.markers)
            lark = "\n".join([source, *rules])
    return {"lark_grammar": embed(lark, constraint.embedding) if constraint.embedding else lark}


def _parse_schema(source: str, *, is_strict: bool) -> dict[str, Any]:
    too_deep = ValueError(f"it is nested past the limit of {limits.SCHEMA_DEPTH} levels")
    try:
        schema = json.loads(source)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(schema := {} if schema is True else schema, dict):
        raise ValueError("a schema must be a JSON object")
    if json_depth(schema) > limits.SCHEMA_DEPTH:
        raise too_deep
    options: dict[str, object] = {"whitespace_pattern": _JSON_WHITESPACE}
    if not is_strict:
        remove_unenforceable(schema)
        options |= LENIENT_OPTIONS
    return schema | {"x-guidance": options}


def _normalize_gbnf(source: str) -> str:
    """Rewrite the GBNF that SGLang accepts and llguidance's converter misreads.

    The converter turns each non-recursive rule except `root` into a greedy lexeme, which can reject
    valid replies. A new root above the old one makes a non-recursive grammar a single lexeme, where
    greedy matching loses nothing.
    """
    rules = _GBNF_PIECE.sub(_normalize_gbnf_piece, source)
    if not re.search(r"(?m)^ ?the-root ?::=", rules):
        raise ValueError("it has no rule named root")
    return rules + "\nroot ::= the-root\n"


def _normalize_gbnf_piece(match: re.Match[str]) -> str:
    text = match[0]
    if text[0] in '"[':
        return _GBNF_ESCAPE.sub(_normalize_gbnf_escape, text)
    if text[0] == "#" or text[0].isspace():  # An alternative may begin a line.
        return " |" if re.sub("#.*", "", text).endswith("|") else "\n" if "\n" in text else " "
    return {"root": "the-root", "start": "the-start", ".": r"(. | [\n])"}.get(text, text)


def _normalize_gbnf_escape(match: re.Match[str]) -> str:
    if match[3] is not None and (match[3].isalnum() or match[3] in '"\\[]'):
        return match[0]
    code = ord(match[3]) if match[3] else int(match[1] or match[2], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _marker(text: str, tokenizer: LLTokenizer) -> str:
    return _special_token(text, tokenizer) or dump_json(text)


def _special_token(text: str, tokenizer: LLTokenizer) -> str | None:
    """Return the Lark name of the special token `text`, which a plain literal would not match."""
    tokens = tokenizer.tokenize_str(text, parse_special=True)
    is_special = len(tokens) == 1 and tokenizer.is_special_token(tokens[0])
    return f"<[{tokens[0]}]>" if is_special else None

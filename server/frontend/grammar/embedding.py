"""Rewrites a custom tool's Lark grammar so that it matches a value in a call, for `translate`.

llguidance's lexer is greedy and never backtracks, so a terminal such as `/.+/s` would swallow the
text that closes the value. A grammar without recursion therefore becomes one lazy terminal that
includes that text. In a JSON string, each literal and regex is also rewritten to match its escapes.
"""

import json
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher, LLTokenizer

from server.frontend.grammar.constraint import Embedding
from server.frontend.json_values import dump_json

_STRING = r'"(?:\\.|[^"\\\n])*"'
_IMPORT = re.compile(r"(?m)^[ \t]*%import +common(?:\.(\w+)(?: *-> *(\w+))?| *\(([\w, ]+)\))")
_LARK_PIECE = re.compile(
    rf"""(?P<skipped>//.*|\#.*|->[ \t]*[a-z_][\w-]*)
    |(?P<import>%import.*)
    |(?P<range>(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING}))
    |(?P<string>{_STRING})i?
    |(?P<regex>/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*))
    |(?P<definition>^[ \t]*[?!]?(?P<defined>_?[a-z][\w-]*)(?:\.-?\d+)?[ \t]*:)
    |(?P<ignore>%ignore)
    |(?P<extension>%\w+|<[^>\s]+>|@[\w-]+|~(?![ \t]*\d)|^[ \t]*[\w-]+\[.*\][ \t]*:)
    |(?P<rule>_?[a-z][\w-]*)
    |[\w-]+""",
    re.MULTILINE | re.VERBOSE,
)
_REGEX_PIECE = re.compile(
    r"""\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)]|\(\?P?<\w+>
    |\{[\d, ]*\}|[()|*+?^$]|\\[AzbB]
    |(?P<atom>\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]
    |\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.)""",
    re.DOTALL | re.VERBOSE,
)
_ESCAPED_CHARS = ['"', "\\", *map(chr, range(0x20))]
_UNESCAPED_CLASS = r'[^"\\\x00-\x1f]'
# The terminals of Lark's `common` that can match a character that JSON escapes
_COMMON_TERMINALS = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def embed(source: str, embedding: Embedding) -> str:
    """Return a grammar for the text that `source` describes, followed by `embedding.end`."""
    source = _IMPORT.sub(_expand_import, source)
    pieces = list(_LARK_PIECE.finditer(source))
    if unsupported := next((piece[0] for piece in pieces if piece["extension"]), None):
        raise ValueError(f"a custom tool's grammar cannot use {unsupported.strip()}")
    rules = [piece["defined"] for piece in pieces if piece["defined"]]
    if "start" not in rules:
        raise ValueError("a custom tool's grammar has no rule named start")
    is_regular = _is_regular(pieces)
    names = {rule: f"rule_{rule}" for rule in rules}
    if is_regular:  # In Lark, an upper-case name is a terminal.
        names = {rule: f"RULE{number}_{rule.upper()}" for number, rule in enumerate(rules)}
    body = _LARK_PIECE.sub(lambda piece: _rewrite(piece, names, embedding), source)
    options = "[lazy]" if is_regular else ""
    return f"start{options}: {names['start']} {dump_json(embedding.end)}\n{body}"


def _expand_import(match: re.Match[str]) -> str:
    names = [(match[1], match[2])] if match[1] else [(n.strip(), "") for n in match[3].split(",")]
    return "\n".join(
        f"{alias or name}: /{_COMMON_TERMINALS[name]}/"
        if name in _COMMON_TERMINALS
        else f"%import common.{name} -> {alias or name}"
        for name, alias in names
    )


def _is_regular(pieces: list[re.Match[str]]) -> bool:
    """Return True if no rule is recursive and no text is ignored between terminals."""
    graph, rule = TopologicalSorter[str](), ""
    for piece in pieces:
        rule = piece["defined"] or rule
        if piece["rule"]:
            graph.add(rule, piece["rule"])
    try:
        graph.prepare()
    except CycleError:
        return False
    return not any(piece["ignore"] for piece in pieces)


def _rewrite(piece: re.Match[str], names: dict[str, str], embedding: Embedding) -> str:
    match piece.lastgroup:
        case "skipped":
            return ""
        case "definition":
            return f"{names[piece['defined']]}:"
        case "rule":
            if piece[0] not in names:
                raise ValueError(f"a custom tool's grammar has no rule named {piece[0]}")
            return names[piece[0]]
        case "string" if embedding.is_json_string:
            escaped = dump_json(_literal_text(piece["string"]))[1:-1]
            return dump_json(escaped) + piece[0].removeprefix(piece["string"])
        case "range" if embedding.is_json_string:
            first, last = (_hex_escapes(_literal_text(piece[end])) for end in ("first", "last"))
            return f"/{_escape_atom(f'[{first}-{last}]')}/"
        case "regex" if embedding.is_json_string:
            return f"/{_escape_regex(piece['pattern'], piece['flags'])}/{piece['flags']}"
    return piece[0]


def _literal_text(literal: str) -> str:
    as_json = re.sub(r"\\.", lambda pair: r"\u00" if pair[0] == r"\x" else pair[0], literal)
    return str(json.loads(as_json, strict=False))


def _escape_regex(pattern: str, flags: str) -> str:
    """Return a regex that matches the JSON escaping of each text that `pattern` matches."""
    result, dot_all = [], ["s" in flags]  # whether a dot matches a newline, in each open group
    for piece in _REGEX_PIECE.finditer(pattern):
        text = piece[0]
        if piece["atom"]:
            dot = r"[\s\S]" if dot_all[-1] else r"[^\n]"
            text = _escape_atom(dot if text == "." else text)
        elif text == ")" and len(dot_all) > 1:
            dot_all.pop()
        elif text[0] == "(":
            is_on = "s" in (piece["on"] or "") or (dot_all[-1] and "s" not in (piece["off"] or ""))
            if text[-1] == ")":  # Flags without a group apply to the rest of the enclosing one.
                dot_all.pop()
            dot_all.append(is_on)
        result.append(text)
    return "".join(result)


@cache
def _escape_atom(atom: str) -> str:
    """Rewrite a regex for one character, so that it matches that character in a JSON string."""
    if len(atom) == 1 and atom not in _ESCAPED_CHARS:
        return atom
    # Ask llguidance which bytes can begin the atom, since Python's regexes have another syntax.
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{atom}/", log_level=0)
    first_bytes = int.from_bytes(matcher.compute_bitmask(), "little")
    escaped = [char for char in _ESCAPED_CHARS if first_bytes >> ord(char) & 1]
    if matcher.is_error() or not escaped:  # Compiling the whole grammar reports the error.
        return atom
    choices = "|".join(_hex_escapes(dump_json(char)[1:-1]) for char in escaped)
    has_others = first_bytes.bit_count() > len(escaped)
    others = f"|[{atom}&&{_UNESCAPED_CLASS}]" if has_others else ""
    return f"(?:(?-i:{choices}){others})"


def _hex_escapes(text: str) -> str:
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")

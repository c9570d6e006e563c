"""Converts the Python literals that Qwen's models write for arrays and objects, for `qwen_xml`.

`ast.literal_eval` would reject a mix of both languages, such as `{'done': true}`, and it is not
safe on long or deeply nested input.
"""

import re

from server.frontend.json_values import dump_json, is_json

_PIECE = re.compile(
    r"""(?P<quote>['"])(?P<body>(?:\\.|(?!(?P=quote)).)*+)(?P<closed>(?P=quote))?"""
    r"|True|False|None|[()]|,(?=\s*+[\]})])",
    re.DOTALL,
)
_REPLACEMENTS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_IN_STRING = re.compile(
    r'\\(?:x[0-9a-fA-F]{2}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}|.)|["\x00-\x1f]', re.DOTALL
)


def python_to_json(source: str) -> str | None:
    """Return `source` as JSON, or None if it is not a literal that JSON can express."""
    converted = _PIECE.sub(_convert_piece, source)
    return converted if is_json(converted) else None


def _convert_piece(piece: re.Match[str]) -> str:
    if not piece["quote"]:
        return _REPLACEMENTS[piece[0]]
    return '"' + _IN_STRING.sub(_convert_escape, piece["body"]) + '"' * bool(piece["closed"])


def _convert_escape(match: re.Match[str]) -> str:
    text = match[0]
    if len(text) > 2:
        text = chr(int(text[2:], 16))
    elif text == r"\'":
        text = "'"
    elif len(text) == 2 and text[1] in '"\\bfnrtu':  # These mean the same in JSON.
        return text
    return dump_json(text)[1:-1]

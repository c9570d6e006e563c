"""Describes the server's flags and presets to the chart, so that it can refuse bad `args`.

`charts.render` writes the table to files/flags.json, and templates/_flags.tpl reads it.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from launcher.settings.aliases import OPPOSITES, SYNONYMS, TOKEN_COUNTS, spellings
from launcher.settings.fields import options
from launcher.settings.flags import SHORT_FLAGS
from launcher.settings.foreign import ANY, FOREIGN, Foreign
from launcher.settings.models import PER_MODEL
from launcher.settings.option import BOOLEANS, Option, expected, flag

PATTERNS = {
    str: r".*\S.*",
    int: r"[+-]?\d[\d_]*",
    float: r"[+-]?\.?\d[\d_.]*(e[+-]?\d+)?|inf",
    dict: r"\s*\{.*\}\s*",
}


def _any_of(words: Iterable[object]) -> str:
    return "|".join(re.escape(str(word)) for word in words)


def _words_for(value: bool) -> list[str]:
    return [word for word, meaning in BOOLEANS.items() if meaning == value]


def _setting_row(spelling: str, name: str, option: Option) -> dict[str, object]:
    row: dict[str, object] = {"name": flag(name), "advice": f"It must be {expected(option)}."}
    if option.kind is bool:
        off = _words_for(spelling in OPPOSITES)
        return row | {"takes": "none", "pattern": _any_of(BOOLEANS), "off": off}
    pattern = _any_of(option.choices) or PATTERNS[option.kind]
    if name in TOKEN_COUNTS:
        pattern += r"|[\d.]+[km]"
    row |= {"takes": "many" if option.many else "one", "pattern": pattern}
    limits = {"low": option.low, "high": option.high, "synonyms": [*SYNONYMS.get(name, ())] or None}
    return row | {key: value for key, value in limits.items() if value is not None}


def _foreign_row(name: str, foreign: Foreign) -> dict[str, object]:
    row: dict[str, object] = {"name": flag(name), "advice": foreign.remedy}
    if foreign.accepted in ("true", "false"):
        return row | {
            "takes": "boolean",
            "pattern": _any_of(_words_for(BOOLEANS[foreign.accepted])),
        }
    pattern = ".*" if foreign.accepted == ANY else _any_of(foreign.accepted.split())
    return row | {"takes": "one", "pattern": pattern}


def _flags() -> dict[str, object]:
    known = options() | {"config": Option(str)}
    rows = {flag(name): _foreign_row(name, row) for row in FOREIGN for name in row.names.split()}
    for spelling, name in (spellings() | {"config": "config"}).items():
        rows[flag(spelling)] = _setting_row(spelling, name, known[name])
    short = {typed: rows[flag(name)] for typed, name in SHORT_FLAGS.items() if flag(name) in rows}
    return dict(sorted((rows | short).items()))


def _preset(path: Path) -> list[str]:
    return [f"--{key}={value}" for key, value in yaml.safe_load(path.read_text()).items()]


def flag_table(presets: Path) -> str:
    """Return the table as JSON, with one line for each entry so that its changes are readable."""
    sections: dict[str, dict[str, object]] = {
        "flags": _flags(),
        "presets": {path.stem: _preset(path) for path in sorted(presets.glob("*.yaml"))},
        "perModel": dict.fromkeys(map(flag, PER_MODEL), True),
    }
    texts = []
    for title, section in sections.items():
        lines = ",\n".join(f'    "{key}": {json.dumps(row)}' for key, row in section.items())
        texts.append(f'  "{title}": {{\n{lines}\n  }}')
    return "{\n" + ",\n".join(texts) + "\n}\n"

"""Configures Jinja as transformers does for chat templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from server.frontend.errors import TextError


class ChatEnvironment(ImmutableSandboxedEnvironment):
    """The sandbox hides Python's internals from a template, but does not bound its cost."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,  # The optimizer runs parts of a template as it compiles.
        )
        self.filters["tojson"] = _tojson
        self.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's filter, whose HTML escapes and sorted keys no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise TextError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

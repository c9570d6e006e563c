"""What a template can show, found by giving it small chats. Its source is no guide to that."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from server.frontend.errors import TextError

if TYPE_CHECKING:
    from server.frontend.text.chat_template import ChatTemplate

_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "offered_probe", "description": "A probe", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class TemplateAbilities(Struct, frozen=True):
    shows_system: bool
    shows_tools: bool
    shows_calls: bool  # and their results
    shows_parallel_calls: bool


def probe_abilities(template: "ChatTemplate") -> TemplateAbilities:
    def shows_calls(count: int) -> bool:
        ids = [f"{index:09}" for index in range(count)]  # as Mistral's templates want them
        calls = [
            {"id": at, "type": "function", "function": {"name": f"f{at}", "arguments": {"a": "b"}}}
            for at in ids
        ]
        results = [{"role": "tool", "tool_call_id": at, "content": f"r{at}"} for at in ids]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        text = _try(template, [_USER, turn, *results], tools)
        return all(f"f{at}" in text and f"r{at}" in text for at in ids)

    tools = _TOOLS if "offered_probe" in _try(template, [_USER], _TOOLS) else None
    system = {"role": "system", "content": "system_probe"}
    return TemplateAbilities(
        shows_system="system_probe" in _try(template, [system, _USER], None),
        shows_tools=tools is not None,
        shows_calls=shows_calls(1),
        shows_parallel_calls=shows_calls(2),
    )


def probe_turns(template: "ChatTemplate") -> str:
    """A plain chat, up to the last thing that its user says."""
    chat = [_USER, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "end_probe"}]
    return _try(template, chat, None).partition("end_probe")[0]


def _try(template: "ChatTemplate", messages: Sequence[Mapping[str, object]], tools: object) -> str:
    try:
        return template.render(messages, True, {"tools": tools})
    except TextError:
        return ""

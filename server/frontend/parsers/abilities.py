"""Renders sample chats to learn what a template supports, which its source does not reveal."""

from functools import lru_cache

from msgspec import Struct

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


@lru_cache(maxsize=64)
def probe_abilities(template: ChatTemplate) -> TemplateAbilities:
    tools = _TOOLS if "offered_probe" in template.probe([_USER], tools=_TOOLS) else None
    system = {"role": "system", "content": "system_probe"}
    return TemplateAbilities(
        shows_system="system_probe" in template.probe([system, _USER], tools=None),
        shows_tools=tools is not None,
        shows_calls=_shows_calls(template, tools, 1),
        shows_parallel_calls=_shows_calls(template, tools, 2),
    )


def _shows_calls(template: ChatTemplate, tools: object, count: int) -> bool:
    ids = [f"{index:09}" for index in range(count)]  # Mistral's templates require nine characters.
    calls = [
        {"id": id, "type": "function", "function": {"name": f"f{id}", "arguments": {"a": "b"}}}
        for id in ids
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": f"r{id}"} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    text = template.probe([_USER, turn, *results], tools=tools)
    return all(f"f{id}" in text and f"r{id}" in text for id in ids)

"""Renders sample chats to learn what a template supports, which its source does not reveal."""

from functools import lru_cache

from msgspec import Struct

from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.roles import PROBE_TOOLS

_USER = {"role": "user", "content": "Hello"}


class TemplateAbilities(Struct, frozen=True):
    shows_system: bool
    shows_tools: bool
    shows_calls: bool  # and their results
    shows_parallel_calls: bool
    shows_text_arguments: bool  # those of a call that was cut short, which are not an object


@lru_cache(maxsize=64)
def probe_abilities(template: ChatTemplate) -> TemplateAbilities:
    tools = PROBE_TOOLS if "offered_probe" in template.probe([_USER], tools=PROBE_TOOLS) else None
    system = {"role": "system", "content": "system_probe"}
    return TemplateAbilities(
        shows_system="system_probe" in template.probe([system, _USER], tools=None),
        shows_tools=tools is not None,
        shows_calls=_shows_calls(template, tools, 1),
        shows_parallel_calls=_shows_calls(template, tools, 2),
        shows_text_arguments="cut_probe" in _probe_calls(template, tools, ["0" * 9], "cut_probe"),
    )


def _shows_calls(template: ChatTemplate, tools: object, count: int) -> bool:
    ids = [f"{index:09}" for index in range(count)]  # Mistral's templates require nine characters.
    text = _probe_calls(template, tools, ids, {"a": "b"})
    return all(f"f{id}" in text and f"r{id}" in text for id in ids)


def _probe_calls(template: ChatTemplate, tools: object, ids: list[str], arguments: object) -> str:
    calls = [
        {"id": id, "type": "function", "function": {"name": f"f{id}", "arguments": arguments}}
        for id in ids
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": f"r{id}"} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    return template.probe([_USER, turn, *results], tools=tools)

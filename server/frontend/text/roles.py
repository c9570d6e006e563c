"""Fits the order of a chat's roles to what its template accepts, before `rendering` runs it.

A chat that the template accepts is left as it is. Otherwise a message is changed where it stands,
and never moved to the start, so the prompt before it is still in the prefix cache.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from msgspec import structs

from server.frontend.request import Chat

if TYPE_CHECKING:
    from server.frontend.text.chat_template import ChatTemplate

_Message = Mapping[str, Any]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "offered_probe", "description": "A probe", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION}]

_EMPTY_USER = {"role": "user", "content": ""}
_EMPTY_ASSISTANT = {"role": "assistant", "content": ""}


def alternates(messages: Sequence[_Message]) -> bool:
    """Return True if the user and the assistant take turns, after at most one system message."""
    turns = messages[_count_leading_system(messages[:1]) :]
    roles = ("user", "assistant")
    return bool(turns) and all(turn["role"] == roles[index % 2] for index, turn in enumerate(turns))


def fit_roles(chat: Chat, template: "ChatTemplate", *, allow_system: bool = True) -> Chat:
    """Rewrite the turns that the template would refuse, move, or show under another role."""
    messages, has_tools = chat.messages, bool(chat.tools)
    leading = _count_leading_system(messages)
    if leading and not (allow_system and _renders_in_order(template, "system user", has_tools)):
        messages, leading = _replace_system_messages(messages, template), 0
    elif leading > 1 and not _renders_in_order(template, "system system user", has_tools):
        messages, leading = [_join(messages[:leading]), *messages[leading:]], 1
    system, turns = messages[:leading], messages[leading:]
    if any(turn["role"] == "system" for turn in turns) and not (
        allow_system
        and _renders_in_order(template, "system user system assistant system user", has_tools)
    ):
        turns = _replace_system_messages(turns, template)
    if _needs_first_user_turn(turns, template, has_tools):
        turns = [_EMPTY_USER, *turns]
    if not alternates(turns) and not _renders_in_order(
        template, "user user assistant assistant", has_tools
    ):
        turns = _make_alternating(turns)
    return structs.replace(chat, messages=[*system, *turns])


def _count_leading_system(messages: Sequence[_Message]) -> int:
    others = (index for index, message in enumerate(messages) if message["role"] != "system")
    return next(others, len(messages))


def _is_query(message: _Message) -> bool:
    """Tell a user's own message from a tool's result in a user turn, as Qwen's templates do."""
    if message["role"] != "user":
        return False
    text = message["content"].strip()
    return not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


def _join(messages: Sequence[_Message]) -> _Message:
    """Merge messages into one, which has the role of the last."""
    joined = dict(messages[-1])
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined


def _replace_system_messages(
    messages: Sequence[_Message], template: "ChatTemplate"
) -> list[_Message]:
    """Give each system message another role, and move it after any tool results next to it."""
    turns: list[_Message] = []
    waiting: list[_Message] = []
    for message in messages:
        if message["role"] == "system":
            waiting += [message] if message["content"].strip() else []
        elif not waiting or message["role"] == "tool":
            turns.append(message)
        elif _is_query(message):
            turns.append(_join([*waiting, message]))
            waiting = []
        else:
            turns += [_system_as_turn(waiting, turns, template), message]
            waiting = []
    return [*turns, _system_as_turn(waiting, turns, template)] if waiting else turns


def _system_as_turn(
    system: Sequence[_Message], earlier: Sequence[_Message], template: "ChatTemplate"
) -> _Message:
    """Wrap system messages in a user or tool turn, when no user message follows to join."""
    text = _join(system)["content"]
    if earlier and not _is_query(earlier[-1]) and _only_tool_turns_keep_reasoning(template):
        return {"role": "tool", "content": f"System message:\n{text}"}
    return {"role": "user", "content": text}


def _needs_first_user_turn(
    turns: Sequence[_Message], template: "ChatTemplate", has_tools: bool
) -> bool:
    first_role = turns[0]["role"] if turns else None
    if first_role == "tool":  # Qwen's templates would write the result outside any turn.
        return True
    if first_role == "assistant" and not _renders_in_order(template, "assistant user", has_tools):
        return True
    return not any(map(_is_query, turns)) and not _renders_in_order(template, "system", has_tools)


def _make_alternating(turns: Sequence[_Message]) -> list[_Message]:
    """Join consecutive texts of one role, and add the turns that are missing around calls."""
    runs = [[turn] for turn in turns[:1]]
    for previous, turn in pairwise(turns):
        match _kind(previous), _kind(turn):
            case ("user", "user") | ("assistant", "assistant"):
                runs[-1].append(turn)
            case "call" | "tool", "user":
                runs += [[_EMPTY_ASSISTANT], [turn]]
            case "assistant", "call":  # Not joined: a template may drop the text beside a call.
                runs += [[_EMPTY_USER], [turn]]
            case _:
                runs.append([turn])
    return [_join(run) for run in runs]


def _kind(message: _Message) -> str:
    return "call" if message.get("tool_calls") else str(message["role"])


@lru_cache(maxsize=256)
def _renders_in_order(template: "ChatTemplate", roles: str, has_tools: bool) -> bool:
    """Return True if the template shows a chat with these space-separated roles, in order."""
    messages = [
        {"role": role, "content": f"97318264{index}"} for index, role in enumerate(roles.split())
    ]
    variables: dict[str, Any] = {"tools": PROBE_TOOLS} if has_tools else {}
    text = template.probe(messages, **variables)
    positions = [text.find(message["content"]) for message in messages]
    if not all(before < after for before, after in pairwise([-1, *positions])):
        return False
    # With tools, Llama's templates show the first turn as the user's, whatever its role is.
    first = _count_leading_system(messages[:1])
    if not has_tools or first == len(messages) or messages[first]["role"] == "user":
        return True
    messages[first]["role"] = "user"
    return template.probe(messages, **variables) != text


@lru_cache(maxsize=64)
def _only_tool_turns_keep_reasoning(template: "ChatTemplate") -> bool:
    """Return True if a user turn removes earlier reasoning, and a tool's result does not."""
    reply = {"role": "assistant", "content": "Hello", "reasoning_content": "reasoning_probe"}
    after_user, after_result = (
        template.probe([{"role": "user", "content": "Hello"}, reply, last])
        for last in ({"role": role, "content": "last_probe"} for role in ("user", "tool"))
    )
    keeps_both = "reasoning_probe" in after_result and "last_probe" in after_result
    return keeps_both and "reasoning_probe" not in after_user

"""Validates a chat's tools and calls, and rewrites them into a form that its template can show."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import msgspec
from msgspec import structs

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.json_values import dump_json, json_depth
from server.frontend.parsers.abilities import probe_abilities
from server.frontend.parsers.hermes import HermesSyntax
from server.frontend.parsers.llama import LlamaSyntax
from server.frontend.parsers.mistral import MistralSyntax
from server.frontend.parsers.qwen_xml import QwenXmlSyntax
from server.frontend.parsers.syntax import NAME, ToolSyntax
from server.frontend.request import Chat, NamedTool
from server.frontend.text.chat_template import ChatTemplate

_Message = Mapping[str, Any]

# Text in a chat template that reveals its syntax. The first match wins.
_TEMPLATE_SIGNS = {
    "<function=": "qwen3_coder",
    "[TOOL_CALLS]": "mistral",
    "<tool_call>": "hermes",
    "ipython": "llama3",
}


def choose_syntax(name: str | None, template_source: str) -> ToolSyntax:
    """Return the syntax that --tool-call-parser names, or detect it from the template."""
    detected = (name for sign, name in _TEMPLATE_SIGNS.items() if sign in template_source)
    name = name or next(detected, "hermes")
    if name in ("qwen3_coder", "qwen3_xml"):
        return QwenXmlSyntax()
    if name in ("llama3", "llama3_json"):
        return LlamaSyntax()
    return MistralSyntax(template_source) if name == "mistral" else HermesSyntax()


def normalize_chat(chat: Chat, syntax: ToolSyntax) -> Chat:
    """Validate the chat, parse its calls' arguments, and convert their ids for the family."""
    _check_tools(chat)
    calls = [call for message in chat.messages for call in message.get("tool_calls") or ()]
    texts = [text for call in calls if isinstance(text := call["function"]["arguments"], str)]
    values = sum(text.count(mark) for text in texts for mark in ",[{")
    what = "commas and opening brackets in the arguments of its tool calls"
    limits.check(values, limits.ARGUMENT_VALUES, what, "messages", "Shorten the history")
    messages = [_normalize_message(message, syntax) for message in chat.messages]
    return structs.replace(chat, messages=messages)


def fit_to_template(chat: Chat, syntax: ToolSyntax, template: ChatTemplate) -> Chat:
    """Rewrite the tools and calls that the template would drop or refuse."""
    messages, tools, abilities = chat.messages, chat.tools, probe_abilities(template)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        if not abilities.shows_text_arguments:
            messages = [_with_object_arguments(message) for message in messages]
        if not abilities.shows_calls:
            messages = _calls_as_text(messages, syntax)
        elif not abilities.shows_parallel_calls:
            messages = list(_one_call_per_turn(messages))
    if tools and not abilities.shows_tools:
        role = "system" if abilities.shows_system else "user"
        messages, tools = _with_preface(messages, role, _describe_tools(tools, syntax)), ()
    return structs.replace(chat, messages=messages, tools=tools)


def _check_tools(chat: Chat) -> None:
    limits.check(len(chat.tools), limits.TOOLS, "tools", "tools", "Offer fewer")
    names: set[str] = set()
    for tool in chat.tools:
        name = tool["function"]["name"]
        if not 0 < len(name) <= limits.TOOL_NAME_CHARS or not NAME.fullmatch(name):
            raise InvalidRequestError(
                "tools",
                f"The tool name {name[:100]!r} must have 1 to {limits.TOOL_NAME_CHARS} characters, "
                "and no space, bracket, quote or backslash.",
            )
        if name in names:
            raise InvalidRequestError("tools", f"Two tools are named {name!r}.")
        names.add(name)
        _check_depth(tool["function"].get("parameters"), "tools")
    if isinstance(choice := chat.tool_choice, NamedTool) and choice.name not in names:
        message = f"tool_choice names {choice.name[:100]!r}, which is not one of the tools."
        raise InvalidRequestError("tool_choice", message)
    if choice == "required" and not names:
        message = "tool_choice requires a call, but no tool is given."
        raise InvalidRequestError("tool_choice", message)


def _check_depth(value: object, param: str) -> None:
    what = "levels of nesting in a tool's parameters or a call's arguments"
    limits.check(json_depth(value), limits.JSON_DEPTH, what, param, "Flatten it")


def _normalize_message(message: _Message, syntax: ToolSyntax) -> _Message:
    result = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_normalize_call(call, syntax) for call in calls]
    if message["role"] == "tool" and (call_id := syntax.call_id(message.get("tool_call_id", ""))):
        result["tool_call_id"] = call_id
    return result


def _normalize_call(call: _Message, syntax: ToolSyntax) -> _Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        # Keep a truncated call's arguments as text, or its conversation could never continue.
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments.strip() or "{}", type=dict | None) or {}
    _check_depth(arguments, "messages")
    result = {**call, "function": {**call["function"], "arguments": arguments}}
    if call_id := syntax.call_id(call.get("id", "")):
        result["id"] = call_id
    return result


def _with_object_arguments(message: _Message) -> _Message:
    calls = []
    for call in message.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            arguments = _recover_arguments(arguments)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _recover_arguments(text: str) -> dict[str, Any]:
    """Close an object that was cut short. Text that is still invalid becomes one argument."""
    for quote, brackets in product(('"', ""), ("}", "]}", "}}", "}]}")):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(text + quote + brackets, type=dict)
            _check_depth(arguments, "messages")
            return arguments
    return {"arguments": text}


def _calls_as_text(messages: Sequence[_Message], syntax: ToolSyntax) -> list[_Message]:
    turns: list[tuple[_Message, list[str]]] = []
    follows_result = False
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            parts.append(syntax.write(call["function"]["name"], call["function"]["arguments"]))
        if role == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if follows_result and role in ("tool", "user"):  # Some templates need alternating roles.
            turns[-1][1].extend(parts)
        else:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(({"role": "user"} if role == "tool" else rest, parts))
        follows_result = role == "tool"
    return [{**turn, "content": "\n".join(filter(None, parts))} for turn, parts in turns]


def _one_call_per_turn(messages: Sequence[_Message]) -> Iterator[_Message]:
    """Split parallel calls into one turn each, placed just before that call's result."""
    pending_calls: dict[object, _Message] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from pending_calls.values()
            pending_calls.clear()
        if len(calls := message.get("tool_calls", ())) > 1:
            for index, call in enumerate(calls):
                key = index if call.get("id") in pending_calls else call.get("id")
                content = "" if index else message["content"]
                pending_calls[key] = {**message, "content": content, "tool_calls": [call]}
            continue
        if pending_calls:
            key = message.get("tool_call_id")
            yield pending_calls.pop(key if key in pending_calls else next(iter(pending_calls)))
        yield message
    yield from pending_calls.values()


def _describe_tools(tools: Sequence[_Message], syntax: ToolSyntax) -> str:
    functions = "\n".join(dump_json(tool["function"]) for tool in tools)
    return (
        f"You can call these functions:\n{functions}\n\n"
        f"To call one, reply in this form:\n{syntax.write('function_name', {'key': 'value'})}\n"
        "Its result will come back to you. If you need no function, just answer."
    )


def _with_preface(messages: Sequence[_Message], role: str, text: str) -> list[_Message]:
    first, *rest = messages
    if first["role"] not in (role, "system"):
        return [{"role": role, "content": text}, *messages]
    parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
    return [{**first, "content": "\n\n".join(filter(None, parts))}, *rest]

"""From a chat to the text of its prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from server.frontend.errors import TextError
from server.frontend.request import Chat

if TYPE_CHECKING:  # Probes import this module, and must not wait for the tokenizer's libraries.
    from server.frontend.text.chat_template import ChatTemplate
    from server.frontend.text.escaping import Escaper
    from server.frontend.text.tokenizer import Tokenizer

_UNTRUSTED_ROLES = ("user", "tool", "query", "document")
# Marks where a continued message ends. Its space shows whether the template trims.
_END_MARK = "END_OF_THE_CONTINUED_MESSAGE "


class RenderedChat(Struct):
    text: str
    template: "ChatTemplate"
    escaper: "Escaper | None"  # what must encode the text, if anything in it is escaped


def render_chat(tokenizer: "Tokenizer", chat: Chat) -> RenderedChat:
    """May block for as long as a template may, so call it off the event loop."""
    template = _template(tokenizer, chat)
    if not chat.involves_tools:
        chat, escaper = _escaped(tokenizer, chat)
    else:
        from server.frontend.parsers import tools

        syntax = tools.choose_syntax(tokenizer.chat_options.tool_call_parser, template.source)
        chat = structs.replace(tools.checked(chat, syntax), tools=chat.offered_tools)
        chat, escaper = _escaped(tokenizer, chat)  # before any of it moves to a trusted role
        chat = tools.fitted(chat, syntax, template.abilities)
    text = _cut(chat, template.render(*_arguments(chat)))
    return RenderedChat(text, template, escaper if escaper and escaper.is_escaped(text) else None)


def render_if_quick(tokenizer: "Tokenizer", chat: Chat) -> RenderedChat | None:
    """For a small and plain chat, on the event loop."""
    template = _template(tokenizer, chat)
    if _may_spell_tokens(tokenizer, chat):
        return None
    text = template.render_if_quick(*_arguments(chat))
    return None if text is None else RenderedChat(_cut(chat, text), template, None)


def _template(tokenizer: "Tokenizer", chat: Chat) -> "ChatTemplate":
    if not chat.messages:
        raise TextError("The chat has no messages.")
    template = (tokenizer.tool_template if chat.offered_tools else None) or tokenizer.chat_template
    if template is None:
        raise TextError("This model has no chat template. Start the server with --chat-template.")
    return template


def _may_spell_tokens(tokenizer: "Tokenizer", chat: Chat) -> bool:
    """Most chats cannot, and those never need the escaper to be built."""
    if tokenizer.chat_options.special_tokens_in_messages:
        return False
    untrusted = (each for each in chat.messages if each["role"] in _UNTRUSTED_ROLES)
    texts = (str(value) for message in untrusted for value in message.values())
    return bool(chat.tools) or any(c in text for text in texts for c in tokenizer.marker_initials)


def _escaped(tokenizer: "Tokenizer", chat: Chat) -> tuple[Chat, "Escaper | None"]:
    if not _may_spell_tokens(tokenizer, chat):
        return chat, None
    escaper = tokenizer.escaper
    untrusted = [each if each["role"] in _UNTRUSTED_ROLES else None for each in chat.messages]
    tools, escaped = escaper.escape([chat.tools, untrusted])
    messages = [new or old for new, old in zip(escaped, chat.messages, strict=True)]
    return structs.replace(chat, messages=messages, tools=tools), escaper


def _arguments(chat: Chat) -> tuple[Sequence[Mapping[str, Any]], bool, dict[str, object]]:
    variables = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
    merged = {**variables, **chat.variables, **({"tools": chat.tools} if chat.tools else {})}
    if not chat.continue_final_message:
        return chat.messages, chat.add_generation_prompt, merged
    *earlier, final = chat.messages
    return [*earlier, {**final, "content": final["content"] + _END_MARK}], False, merged


def _cut(chat: Chat, text: str) -> str:
    if not chat.continue_final_message:
        return text
    head, mark, tail = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise TextError("The chat template drops the final message, so it cannot be continued.")
    return head if tail.startswith(" ") else head.rstrip()

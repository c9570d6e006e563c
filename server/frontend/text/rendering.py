"""Renders a chat to the text of its prompt, with escaping and tools applied."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from server.frontend.errors import TextError
from server.frontend.request import Chat, ImageSource
from server.frontend.text import dropped_messages, roles

if TYPE_CHECKING:  # /health needs this module, and must not wait for the tokenizer's libraries.
    from server.frontend.text.chat_template import ChatTemplate
    from server.frontend.text.escaping import Escaper
    from server.frontend.text.tokenizer import Tokenizer

_UNTRUSTED_ROLES = ("user", "query", "document")  # Tool results are escaped more strictly.
# Marks where a continued message ends. Its trailing space reveals whether the template trims.
_END_MARK = "END_OF_THE_CONTINUED_MESSAGE "


class PoolingChat(Chat, frozen=True):
    """An embedding's or a reranker's prompt. `pooling` checks its template once for each batch."""


class RenderedChat(Struct):
    text: str
    template: "ChatTemplate"
    escaper: "Escaper | None"  # set if the text has escapes, and must then be used to encode it
    # For each image token in the text: its image, or None if a trusted message only spells it.
    images: Sequence[ImageSource | None] = ()


def render_chat(tokenizer: "Tokenizer", chat: Chat) -> RenderedChat:
    """Render any chat. This can block for seconds, so call it off the event loop."""
    template = _select_template(tokenizer, chat)
    if not chat.involves_tools:
        chat, escaper = _escape(tokenizer, chat)
    else:
        from server.frontend.parsers import tools

        syntax = tools.choose_syntax(tokenizer.chat_options.tool_call_parser, template.source)
        chat = structs.replace(tools.normalize_chat(chat, syntax), tools=chat.listed_tools)
        # Escape first, because fitting can move untrusted text into a trusted role.
        chat, escaper = _escape(tokenizer, chat)
        chat = tools.fit_to_template(chat, syntax, template)
    if not isinstance(chat, PoolingChat):
        chat = _fit_messages(chat, template)
    text = _cut_at_end_mark(chat, template.render(*_render_arguments(chat)))
    return RenderedChat(text, template, escaper if escaper and escaper.is_escaped(text) else None)


def render_if_quick(tokenizer: "Tokenizer", chat: Chat) -> RenderedChat | None:
    """Render a small chat without tools on the event loop, or return None if that is too slow."""
    template = _select_template(tokenizer, chat)
    if _may_need_escaping(tokenizer, chat):
        return None
    with suppress(TextError):  # The template may accept the chat once `render_chat` has fitted it.
        if isinstance(chat, PoolingChat) or _fits_as_it_is(chat, template):
            text = template.render_if_quick(*_render_arguments(chat))
            if text is not None:
                return RenderedChat(_cut_at_end_mark(chat, text), template, None)
    return None


def _fits_as_it_is(chat: Chat, template: "ChatTemplate") -> bool:
    """Return True if a quick rendering proves that the template shows the whole chat."""
    if not roles.alternates(chat.messages):
        return False
    marked = template.render_if_quick(*_render_arguments(dropped_messages.with_marks(chat)))
    return marked is not None and not dropped_messages.find_dropped(chat, marked)


def _fit_messages(chat: Chat, template: "ChatTemplate") -> Chat:
    """Fit the chat's roles to the template, and refuse the chat if a message is still left out."""
    fitted = roles.fit_roles(chat, template)
    dropped = _find_dropped(template, fitted)
    # Mistral's templates lose the system message once a tool has been called.
    if any(fitted.messages[index]["role"] == "system" for index in dropped):
        fitted = roles.fit_roles(chat, template, allow_system=False)
        dropped = _find_dropped(template, fitted)
    if dropped:
        raise dropped_messages.refusal(fitted, dropped)
    return fitted


def _find_dropped(template: "ChatTemplate", chat: Chat) -> list[int]:
    marked = template.render(*_render_arguments(dropped_messages.with_marks(chat)))
    return dropped_messages.find_dropped(chat, marked)


def _select_template(tokenizer: "Tokenizer", chat: Chat) -> "ChatTemplate":
    if not chat.messages:
        raise TextError("The chat has no messages.")
    template = (tokenizer.tool_template if chat.offered_tools else None) or tokenizer.chat_template
    if template is None:
        raise TextError("This model has no chat template. Start the server with --chat-template.")
    return template


def _may_need_escaping(tokenizer: "Tokenizer", chat: Chat) -> bool:
    """Check cheaply for special tokens in untrusted text, so most chats never need the escaper."""
    if tokenizer.chat_options.special_tokens_in_messages:
        return False
    if chat.tools or any(turn["role"] == "tool" for turn in chat.messages):
        return True
    untrusted = (turn for turn in chat.messages if turn["role"] in _UNTRUSTED_ROLES)
    initials = tokenizer.marker_initials
    texts = (str(value) for message in untrusted for value in message.values())
    return any(char in text for text in texts for char in initials)


def _escape(tokenizer: "Tokenizer", chat: Chat) -> tuple[Chat, "Escaper | None"]:
    if not _may_need_escaping(tokenizer, chat):
        return chat, None
    escaper = tokenizer.escaper
    untrusted = [turn for turn in chat.messages if turn["role"] in _UNTRUSTED_ROLES]
    results = [turn for turn in chat.messages if turn["role"] == "tool"]
    (tools, untrusted), results = escaper.escape([chat.tools, untrusted], results)
    escaped = dict.fromkeys(_UNTRUSTED_ROLES, iter(untrusted)) | {"tool": iter(results)}
    messages = [
        next(escaped[turn["role"]]) if turn["role"] in escaped else turn for turn in chat.messages
    ]
    return structs.replace(chat, messages=messages, tools=tools), escaper


def _render_arguments(chat: Chat) -> tuple[Sequence[Mapping[str, Any]], bool, dict[str, object]]:
    variables = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
    merged = {**variables, **chat.variables, **({"tools": chat.tools} if chat.tools else {})}
    if not chat.continue_final_message:
        return chat.messages, chat.add_generation_prompt, merged
    *earlier, final = chat.messages
    return [*earlier, {**final, "content": final["content"] + _END_MARK}], False, merged


def _cut_at_end_mark(chat: Chat, text: str) -> str:
    if not chat.continue_final_message:
        return text
    head, mark, tail = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise TextError("The chat template drops the final message, so it cannot be continued.")
    return head if tail.startswith(" ") else head.rstrip()

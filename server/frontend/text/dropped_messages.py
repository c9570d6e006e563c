"""Keeps a chat template from silently leaving a message out of the prompt, for `rendering`.

Searching the prompt for a message would not do. A template may trim or quote a message, or remove
its reasoning, and a short message may also occur in the template's own text. So the chat is
rendered a second time, with a numbered mark at both ends of each message.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from server.frontend.errors import TextError
from server.frontend.request import Chat

_MARK = "97318264"  # No template filter changes digits.
_MARKED_INDEX = re.compile(rf"{_MARK}(\d{{6}})9")


def with_marks(chat: Chat) -> Chat:
    messages = list(chat.messages)
    for index in _required(chat.messages):
        mark = f"{_MARK}{index:06}9"
        messages[index] = {**messages[index], "content": mark + messages[index]["content"] + mark}
    return structs.replace(chat, messages=messages)


def find_dropped(chat: Chat, marked_text: str) -> list[int]:
    """Return the indices of the messages that are missing from the rendering of `with_marks`."""
    shown = set(map(int, _MARKED_INDEX.findall(marked_text)))
    return [index for index in _required(chat.messages) if index not in shown]


def refusal(chat: Chat, dropped: Sequence[int]) -> TextError:
    role = chat.messages[dropped[0]]["role"]
    return TextError(
        f"The chat template leaves a message with the role {role!r} out of the prompt, "
        "so the model would not see it. Start the server with a --chat-template that suits "
        "this chat."
    )


def _required(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Exempt blank messages, and the text beside a call, which Llama's templates leave out."""
    return [
        index
        for index, message in enumerate(messages)
        if message["content"].strip() and not message.get("tool_calls")
    ]

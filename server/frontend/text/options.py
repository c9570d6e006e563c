"""The settings for chats. The launcher imports this module early, so it must stay light."""

from msgspec import Struct


class ChatOptions(Struct, frozen=True, kw_only=True):
    tool_call_parser: str | None = None  # None detects it from the chat template
    reasoning_parser: str | None = None  # None leaves the reasoning in the text
    special_tokens_in_messages: bool = False  # whether a user's text can become a special token

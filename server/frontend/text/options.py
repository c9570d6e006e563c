"""The settings for chats and images. The launcher imports this early, so it must stay light."""

from msgspec import Struct


class ChatOptions(Struct, frozen=True, kw_only=True):
    tool_call_parser: str | None = None  # None detects it from the chat template
    reasoning_parser: str | None = None  # None detects it too, and "none" turns it off
    special_tokens_in_messages: bool = False  # whether a user's text can become a special token

    def reasoning_parser_for(self, template_source: str) -> str | None:
        """Return the reasoning parser to use, or None to leave the reasoning in the text."""
        if self.reasoning_parser is None:
            return "qwen3" if has_think_tags(template_source) else None
        return None if self.reasoning_parser == "none" else self.reasoning_parser


class ImageOptions(Struct, frozen=True, kw_only=True):
    allowed_hosts: frozenset[str] = frozenset()  # in lower-case ASCII; IPv6 has no brackets
    max_per_prompt: int = 999


def has_think_tags(template_source: str) -> bool:
    return "<think>" in template_source or "</think>" in template_source

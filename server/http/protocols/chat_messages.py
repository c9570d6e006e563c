"""The messages of a Chat Completions request, for `chat` and /tokenize."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from server.frontend.errors import InvalidRequestError
from server.frontend.request import ImageSource, ImageUrl, join_content
from server.http.bodies.schemas import (
    Items,
    LenientBody,
    Unsupported,
    field_error,
)

# A proxy may join this line to the next block with no newline, so it ends after its last field.
_BILLING_LINE = re.compile(r"\s*+x-anthropic-billing-header:(?:(?: *+\w++=[^;\s]*+;?)++|.*)\s*")


def parts_for_role(
    role: str, parts: Sequence[str | ImageUrl], param: str
) -> Sequence[str | ImageUrl]:
    """Refuse an image in a role that models are not trained to see one in, and clean the texts."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts) and role not in ("user", "tool"):
        message = f"Only a user's message or a tool's result can have an image, not the {role}'s."
        raise InvalidRequestError(param, message)
    return _without_billing_line(texts) if role == "system" else parts


def _without_billing_line(system_texts: Iterable[str]) -> list[str]:
    """Remove Claude Code's billing line, which changes between runs and so defeats the cache."""
    kept = []
    for text in system_texts:
        if not (line := _BILLING_LINE.match(text)):
            kept.append(text)
        elif rest := text[line.end() :]:
            kept.append(rest)
    return kept


class RefusalPart(LenientBody):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class TextPart(LenientBody):
    type: Literal["text"]
    text: str

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("image_url", "video_url", "audio_url", "input_audio", "file"), ()
    )


class ImageLocation(LenientBody):
    url: str = Field(description="A base64 data URL, or a URL on an allowed host.")


class ImagePart(LenientBody):
    type: Literal["image_url"]
    image_url: ImageLocation | str

    @property
    def image(self) -> ImageUrl:
        return ImageUrl(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class CalledFunction(LenientBody):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ChatToolCall(LenientBody):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        call = {"type": self.type, "function": dict(vars(self.function))}
        return call if self.id is None else {"id": self.id, **call}


class ChatMessage(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart | RefusalPart | ImagePart] | None = Field(
        default=None, description="Optional only in an assistant's message."
    )
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = Field(default=None, description="vLLM's name for reasoning_content.")
    tool_calls: Items[ChatToolCall] = Field(default=[])
    tool_call_id: str | None = None

    unsupported: ClassVar[Unsupported] = dict.fromkeys(("function_call", "audio", "images"), ([],))

    def for_template(self, images: list[ImageSource]) -> dict[str, Any] | None:
        """Return the message in transformers' form, or None if it is only a billing line.

        The message's images are appended to `images`.
        """
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name
        content = self.content or ""
        parts: Sequence[str | ImageUrl] = (
            [content]
            if isinstance(content, str)
            else [part.image if isinstance(part, ImagePart) else part.text for part in content]
        )
        if not (parts := parts_for_role(role, parts, "messages")) and role == "system":
            return None
        message: dict[str, Any] = {"role": role, "content": join_content(parts, images)}
        reasoning = self.reasoning if self.reasoning_content is None else self.reasoning_content
        texts = {
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_call_id": self.tool_call_id,
        }
        message |= {key: text for key, text in texts.items() if isinstance(text, str)}
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise field_error("content", "Field required")
        if self.tool_calls and self.role != "assistant":
            raise field_error("tool_calls", "Only an assistant's message can have calls")
        return self

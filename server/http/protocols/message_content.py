"""The messages and content blocks of a request to Anthropic's API, for `messages`."""

from typing import Annotated, Any, Literal

from server.frontend.request import ImageUrl
from server.http.bodies.schemas import Items, LenientBody
from server.http.protocols.conversation import (
    Conversation,
    by_type,
    tag,
)


class Cacheable(LenientBody):
    cache_control: dict[str, Any] | None = None


class TextBlockParam(Cacheable):
    type: Literal["text"]
    text: str

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_content(role, [self.text])


class Base64Source(LenientBody):
    type: Literal["base64"]
    data: str


class UrlSource(LenientBody):
    type: Literal["url"]
    url: str


class ImageBlockParam(Cacheable):
    type: Literal["image"]
    source: Annotated[
        Annotated[Base64Source, tag("base64")] | Annotated[UrlSource, tag("url")],
        by_type("base64 and url sources"),
    ]

    @property
    def image(self) -> ImageUrl:
        return ImageUrl(self.source.url if isinstance(self.source, UrlSource) else self.source.data)

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_content(role, [self.image])


class PlainTextSource(LenientBody):
    type: Literal["text"]
    data: str


class ContentSource(LenientBody):
    type: Literal["content"]
    content: str | Items[TextBlockParam]


class DocumentBlockParam(Cacheable):
    type: Literal["document"]
    source: Annotated[
        Annotated[PlainTextSource, tag("text")] | Annotated[ContentSource, tag("content")],
        by_type("text and content sources"),
    ]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        """Write the document between tags, so that the model can tell it from the question."""
        source = self.source
        body = [source.data] if isinstance(source, PlainTextSource) else texts_of(source.content)
        labels = {"title": self.title, "context": self.context}
        header = [f"<{name}>{text}</{name}>" for name, text in labels.items() if text]
        return "\n".join(["<document>", *header, *body, "</document>"])

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_content(role, [self.text])


def texts_of(content: str | list[TextBlockParam]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class ThinkingBlockParam(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_reasoning([self.thinking])


class ToolUseBlockParam(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_call(self.id, self.name, self.input)


class ToolReferenceBlockParam(Cacheable):
    """A tool that the client's search has found."""

    type: Literal["tool_reference"]
    tool_name: str


_ResultBlock = Annotated[
    Annotated[TextBlockParam, tag("text")]
    | Annotated[DocumentBlockParam, tag("document")]
    | Annotated[ImageBlockParam, tag("image")]
    | Annotated[ToolReferenceBlockParam, tag("tool_reference")],
    by_type("text, image, document and tool_reference blocks"),
]


class ToolResultBlockParam(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[_ResultBlock] = ""
    is_error: bool = False

    def add_to(self, conversation: Conversation, role: str) -> None:
        # Chat templates have no field for `is_error`.
        parts: list[str | ImageUrl] = ["Error:"] if self.is_error else []
        for block in [self.content] if isinstance(self.content, str) else self.content:
            if isinstance(block, ToolReferenceBlockParam):
                parts.append(conversation.describe_tool(block.tool_name))
            elif isinstance(block, ImageBlockParam):
                parts.append(block.image)
            else:
                parts.append(block if isinstance(block, str) else block.text)
        conversation.add_result(self.tool_use_id, parts)


_Block = Annotated[
    Annotated[TextBlockParam, tag("text")]
    | Annotated[DocumentBlockParam, tag("document")]
    | Annotated[ImageBlockParam, tag("image")]
    | Annotated[ThinkingBlockParam, tag("thinking")]
    | Annotated[ThinkingBlockParam, tag("redacted_thinking")]
    | Annotated[ToolUseBlockParam, tag("tool_use")]
    | Annotated[ToolResultBlockParam, tag("tool_result")],
    by_type("text, image, document, thinking, tool_use and tool_result blocks"),
]


class MessageParam(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]

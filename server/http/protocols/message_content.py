"""The messages and content blocks of a request to Anthropic's API, for `messages`."""

from typing import Annotated, Any, Literal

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
        conversation.add_text(role, [self.text])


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
        conversation.add_text(role, [self.text])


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
    | Annotated[ToolReferenceBlockParam, tag("tool_reference")],
    by_type("text, document and tool_reference blocks"),
]


class ToolResultBlockParam(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[_ResultBlock] = ""
    is_error: bool = False

    def add_to(self, conversation: Conversation, role: str) -> None:
        texts = ["Error:"] * self.is_error  # Chat templates have no field for `is_error`.
        for block in [self.content] if isinstance(self.content, str) else self.content:
            if isinstance(block, ToolReferenceBlockParam):
                texts.append(conversation.describe_tool(block.tool_name))
            else:
                texts.append(block if isinstance(block, str) else block.text)
        conversation.add_result(self.tool_use_id, texts)


_Block = Annotated[
    Annotated[TextBlockParam, tag("text")]
    | Annotated[DocumentBlockParam, tag("document")]
    | Annotated[ThinkingBlockParam, tag("thinking")]
    | Annotated[ThinkingBlockParam, tag("redacted_thinking")]
    | Annotated[ToolUseBlockParam, tag("tool_use")]
    | Annotated[ToolResultBlockParam, tag("tool_result")],
    by_type("text, document, thinking, tool_use and tool_result blocks"),
]


class MessageParam(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]

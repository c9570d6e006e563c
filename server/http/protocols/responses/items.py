"""The items of a Responses request's `input`. Each adds itself to a conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from server.frontend.request import ImageUrl
from server.http.bodies.schemas import Items, LenientBody, Unsupported
from server.http.protocols.conversation import Conversation, by_type, describe_tool, tag
from server.http.protocols.responses.custom_input import INPUT_KEY
from server.http.protocols.responses.tools import TOOL_SEARCH, WithTools, flatten, qualified_name


class InputText(LenientBody):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class InputImage(LenientBody):
    type: Literal["input_image"]
    image_url: str = Field(description="A base64 data URL, or a URL on an allowed host.")

    unsupported: ClassVar[Unsupported] = {"file_id": ()}


_Part = Annotated[
    Annotated[InputText, tag("input_text")]
    | Annotated[InputText, tag("output_text")]
    | Annotated[InputText, tag("text")]
    | Annotated[InputText, tag("reasoning_text")]
    | Annotated[InputText, tag("summary_text")]
    | Annotated[InputImage, tag("input_image")],
    by_type("text and input_image parts"),
]


def _parts(content: str | list[InputText | InputImage]) -> list[str | ImageUrl]:
    if isinstance(content, str):
        return [content]
    return [
        part.text if isinstance(part, InputText) else ImageUrl(part.image_url) for part in content
    ]


class InputMessage(LenientBody):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_Part] = ""

    def add_to(self, conversation: Conversation) -> None:
        role = "system" if self.role == "developer" else self.role
        conversation.add_content(role, _parts(self.content))


class InputReasoning(LenientBody):
    type: Literal["reasoning"]
    content: Items[InputText] = Field(default=[])
    summary: Items[InputText] = Field(default=[])

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning([part.text for part in self.content or self.summary])


class _InputCall(LenientBody):
    call_id: str
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class InputFunctionCall(_InputCall):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, self.function_name, self.arguments)


class InputCustomCall(_InputCall):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, self.function_name, {INPUT_KEY: self.input})


class InputCallOutput(LenientBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[_Part]

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, _parts(self.output))


class InputSearchCall(LenientBody):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: dict[str, Any] | str = Field(default={})

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, TOOL_SEARCH, self.arguments)


class InputSearchOutput(WithTools):
    type: Literal["tool_search_output"]
    call_id: str = ""

    def add_to(self, conversation: Conversation) -> None:
        definitions = [describe_tool(tool.for_template()) for tool in flatten(self.tools)]
        conversation.add_result(self.call_id, definitions or ["No tool was found."])


class AdditionalTools(WithTools):
    """Tools that join those of the request."""

    type: Literal["additional_tools"]


InputItem = Annotated[
    Annotated[InputMessage, tag("message")]
    | Annotated[InputReasoning, tag("reasoning")]
    | Annotated[InputFunctionCall, tag("function_call")]
    | Annotated[InputCallOutput, tag("function_call_output")]
    | Annotated[InputCustomCall, tag("custom_tool_call")]
    | Annotated[InputCallOutput, tag("custom_tool_call_output")]
    | Annotated[InputSearchCall, tag("tool_search_call")]
    | Annotated[InputSearchOutput, tag("tool_search_output")]
    | Annotated[AdditionalTools, tag("additional_tools")],
    by_type("messages, reasoning, and calls of the client's tools", default="message"),
]

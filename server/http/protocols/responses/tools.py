"""The tools of a Responses request. The model sees each one as a function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint
from server.frontend.request import NamedTool, ToolChoice
from server.http.bodies.schemas import Items, LenientBody
from server.http.protocols.conversation import by_type, function_tool, tag
from server.http.protocols.hosted_tools import HOSTED, log_left_out
from server.http.protocols.responses.custom_input import INPUT_KEY

TOOL_SEARCH = "tool_search"
# OpenAI runs these itself, or has trained its models on a definition that no request contains.
_HOSTED_TOOLS = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("computer", "shell", "local_shell", "apply_patch", "programmatic_tool_calling", "clock"),
)
_ReferenceKey = tuple[str, str | None, str | None]  # a tool's type, namespace and name
_Name = Annotated[str, Field(min_length=1, max_length=limits.TOOL_NAME_CHARS)]


def qualified_name(namespace: str | None, name: str) -> str:
    """Return the model's name for a tool. OpenAI allows no dot in a name, so none can collide."""
    return f"{namespace}.{name}" if namespace else name


class FunctionTool(LenientBody):
    type: Literal["function"]
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FreeTextFormat(LenientBody):
    type: Literal["text"]


class GrammarFormat(LenientBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str = Field(min_length=1)


class CustomTool(LenientBody):
    """A tool whose input is one text, instead of JSON arguments."""

    type: Literal["custom"]
    name: _Name
    description: str | None = None
    format: Annotated[
        Annotated[FreeTextFormat, tag("text")] | Annotated[GrammarFormat, tag("grammar")],
        by_type("text and grammar"),
    ] = FreeTextFormat(type="text")

    @property
    def parameters(self) -> dict[str, Any]:
        description = "The tool's whole input, as plain text."
        if isinstance(grammar := self.format, GrammarFormat):
            description += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        properties = {INPUT_KEY: {"type": "string", "description": description}}
        return {"type": "object", "properties": properties, "required": [INPUT_KEY]}


class ToolSearch(LenientBody):
    """A search for more tools. It is a hosted tool unless the client runs it."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


_NamespaceMember = Annotated[
    Annotated[FunctionTool, tag("function")] | Annotated[CustomTool, tag("custom")],
    by_type("function and custom tools"),
]


class NamespaceTool(LenientBody):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Items[_NamespaceMember]


class HostedTool(BaseModel):
    """Keeps its other keys, because the reply echoes them."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(pattern=f"^({'|'.join(_HOSTED_TOOLS)})(_|$)")


Tool = Annotated[
    Annotated[FunctionTool, tag("function")]
    | Annotated[CustomTool, tag("custom")]
    | Annotated[NamespaceTool, tag("namespace")]
    | Annotated[ToolSearch, tag(TOOL_SEARCH)]
    | Annotated[HostedTool, tag(HOSTED)],
    by_type("function, custom, namespace and tool_search tools", hosted=_HOSTED_TOOLS),
]


class WithTools(LenientBody):
    tools: Items[Tool] = Field(default=[], description="Hosted tools are left out.")


class CallableTool(Struct, frozen=True):
    """A client's tool, presented as one function that the model can call."""

    tool: FunctionTool | CustomTool | ToolSearch
    namespace: str | None = None
    preface: str = ""  # goes before the tool's description

    @property
    def name(self) -> str:
        return TOOL_SEARCH if isinstance(self.tool, ToolSearch) else self.tool.name

    @property
    def qualified_name(self) -> str:
        return qualified_name(self.namespace, self.name)

    @property
    def reference_keys(self) -> set[_ReferenceKey]:
        """Return every way in which `tool_choice` can refer to this tool."""
        kind, namespace = self.tool.type, self.namespace
        name = None if kind == TOOL_SEARCH else self.name
        keys: set[_ReferenceKey] = {(kind, namespace, name), (kind, None, name)}
        return keys | {("namespace", None, namespace)} if namespace else keys

    @property
    def input_grammar(self) -> Constraint | None:
        if isinstance(self.tool, CustomTool) and isinstance(self.tool.format, GrammarFormat):
            return Constraint(self.tool.format.syntax, self.tool.format.definition, "tools")
        return None

    def for_template(self) -> dict[str, Any]:
        tool = self.tool
        return function_tool(
            name=self.qualified_name,
            description="\n\n".join(filter(None, (self.preface, tool.description))) or None,
            parameters=tool.parameters,
            strict=tool.strict if isinstance(tool, FunctionTool) else None,
        )


def flatten(tools: Iterable[Tool]) -> Iterator[CallableTool]:
    """Leave out the hosted tools, and replace each namespace with its members."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):  # Describe the namespace only once.
                yield CallableTool(member, tool.name, "" if index else tool.description)
        elif isinstance(tool, HostedTool) or (
            isinstance(tool, ToolSearch) and tool.execution == "server"
        ):
            log_left_out([tool.type], (*_HOSTED_TOOLS, TOOL_SEARCH))
        else:
            yield CallableTool(tool)


class ToolReference(LenientBody):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def key(self) -> _ReferenceKey:
        return self.type, self.namespace, self.name


class ForcedTool(ToolReference):
    type: Literal["function", "custom"]
    name: _Name


class AllowedTools(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolReference]


ToolChoiceObject = Annotated[
    Annotated[ForcedTool, tag("function")]
    | Annotated[ForcedTool, tag("custom")]
    | Annotated[AllowedTools, tag("allowed_tools")],
    by_type("function, custom and allowed_tools"),
]


def apply_choice(
    tools: list[CallableTool], choice: Literal["auto", "none", "required"] | ToolChoiceObject
) -> tuple[list[CallableTool], ToolChoice]:
    """Return the tools that `choice` allows, and the frontend's form of the choice."""
    limits.check(len(tools), limits.TOOLS, "tools", "tools", "Offer fewer")
    if isinstance(choice, str):
        return tools, choice
    if isinstance(choice, AllowedTools):
        allowed = {reference.key for reference in choice.tools}
        return [tool for tool in tools if tool.reference_keys & allowed], choice.mode
    name = qualified_name(choice.namespace, choice.name)
    matches = [tool.qualified_name for tool in tools if choice.key in tool.reference_keys]
    if name in matches or not matches:  # The frontend refuses a name that it does not know.
        return tools, NamedTool(name)
    if len(matches) > 1:
        message = "tool_choice names a tool that several namespaces have. Add its namespace."
        raise InvalidRequestError("tool_choice", message)
    return tools, NamedTool(matches[0])

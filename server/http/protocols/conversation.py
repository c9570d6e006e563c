"""Turns a history of typed items into a chat, for the Responses and Messages requests."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.json_values import dump_json, json_depth
from server.frontend.request import (
    Chat,
    GenerationRequest,
    ImageSource,
    ImageUrl,
    SamplingParams,
    join_content,
)
from server.http.bodies.replies import Formatter, PendingReply
from server.http.context import ServerContext
from server.http.protocols.chat import TemplateVariables
from server.http.protocols.chat_messages import parts_for_role
from server.http.protocols.hosted_tools import HOSTED, hosted_family
from server.http.protocols.openai import OpenAIRequest


def tag(kind: str) -> Tag:
    """Tag a member of a `by_type` union. In an error's path, a bare tag would look like a key."""
    return Tag(f"type={kind}")


def by_type(
    supported: str, default: str | None = None, hosted: tuple[str, ...] = ()
) -> Discriminator:
    """Select a union's member by its `type` key. The error for other types lists `supported`.

    Every version of a tool in `hosted` selects the member that is tagged `HOSTED`.
    """

    def choose(value: object) -> str | None:  # pydantic needs a function with a name.
        kind = (value.get("type") or default) if isinstance(value, dict) else None
        if isinstance(value, BaseModel):  # a default that is written to the OpenAPI document
            kind = vars(value)["type"]
        if not isinstance(kind, str):
            return None
        return f"type={HOSTED if hosted_family(kind, hosted) else kind}"

    message = f"This server supports only {supported} here"
    return Discriminator(choose, custom_error_type="unsupported", custom_error_message=message)


class ConversationRequest(OpenAIRequest):
    """An omitted sampling key takes its value from generation_config.json, if that has one."""

    n: Literal[1] = 1
    return_token_ids: Literal[False] = False
    chat_template_kwargs: TemplateVariables = Field(default={})

    id_prefix: ClassVar[str]
    prompt_param: ClassVar[str]
    _generation: GenerationRequest

    @property
    def generation(self) -> GenerationRequest:
        return self._generation

    @abstractmethod
    def to_chat(self) -> Chat: ...

    @abstractmethod
    def to_sampling(self) -> SamplingParams: ...

    def model_post_init(self, context: object) -> None:
        """Convert the request during validation, which runs on a thread if the body is large."""
        rid, chat, params = self.reply_id(self.id_prefix), self.to_chat(), self.to_sampling()
        self._generation = self.generation_request(
            rid=rid, prompt=chat, prompt_param=self.prompt_param, params=params
        )

    def pending_reply(self, context: ServerContext, formatter: Formatter) -> PendingReply[Any, Any]:
        frontend, request = context.frontends.pick(self.model), self.generation
        return PendingReply(frontend, [request], formatter, request.rid, self.stream)


class SchemaFormat(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["json_schema"]
    name: str = "response"
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(default=None, description="Refuse what cannot be enforced.")


def function_tool(**function: object) -> dict[str, Any]:
    """Write a tool in transformers' form, leaving out the keys that are None."""
    present = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": present}


def describe_tool(definition: Mapping[str, Any]) -> str:
    """Write the definition of a tool that a search has found, for the search's result."""
    depth = json_depth(definition["function"].get("parameters"))
    what = "levels of nesting in a tool's parameters"
    limits.check(depth, limits.JSON_DEPTH, what, "tools", "Flatten it")
    return dump_json(definition)


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[str | ImageUrl] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    tool_call_id: str | None = None

    def message(self, images: list[ImageSource]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": join_content(self.parts, images)}
        if self.thoughts:
            message["reasoning_content"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        return message


class Conversation:
    """Merges consecutive items of a role into one turn, since templates want roles to alternate."""

    def __init__(self, param: str, deferred_tools: Mapping[str, Any] | None = None) -> None:
        self.images: list[ImageSource] = []  # filled by `messages`
        self._param = param
        self._undescribed_tools = dict(deferred_tools or {})
        self._turns: list[_Turn] = []

    def add_content(self, role: str, parts: Sequence[str | ImageUrl]) -> None:
        if (parts := parts_for_role(role, parts, self._param)) or role != "system":
            self._turn(role).parts += parts

    def add_reasoning(self, texts: list[str]) -> None:
        if any(texts):  # Reasoning that another server has encrypted has no text.
            self._turn("assistant").thoughts += texts

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, **function_tool(name=name, arguments=arguments)}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, parts: Sequence[str | ImageUrl]) -> None:
        self._turns.append(_Turn("tool", list(parts), tool_call_id=call_id))

    def describe_tool(self, name: str) -> str:
        """Return a deferred tool's definition when it is first found, and otherwise its name."""
        definition = self._undescribed_tools.pop(name, None)
        return name if definition is None else describe_tool(definition)

    def messages(self) -> list[dict[str, Any]]:
        if not self._turns:
            raise InvalidRequestError(self._param, "There is no message to answer.")
        limits.check(len(self._turns), limits.MESSAGES, "messages", self._param, "Shorten it")
        return [turn.message(self.images) for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]

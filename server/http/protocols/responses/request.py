"""The body of a Responses request, and the chat that it becomes."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BaseModel, Field, field_validator

from server.frontend import limits
from server.frontend.grammar.constraint import json_object, json_schema
from server.frontend.request import Chat, SamplingParams
from server.http.bodies.schemas import Count, Items, LenientBody, Unsupported, example, field_error
from server.http.protocols.conversation import (
    Conversation,
    ConversationRequest,
    SchemaFormat,
    by_type,
    tag,
)
from server.http.protocols.responses.items import AdditionalTools, InputItem, InputSearchOutput
from server.http.protocols.responses.tools import (
    CallableTool,
    ToolChoiceObject,
    WithTools,
    apply_choice,
    flatten,
)

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("reasoning", "text", "tool_choice", "tools", "truncation"),
)


def _as_sent(model: BaseModel) -> dict[str, object]:
    return {"schema" if key == "json_schema" else key: value for key, value in model}


class PlainFormat(LenientBody):
    type: Literal["text", "json_object"]


class TextOptions(LenientBody):
    format: Annotated[
        Annotated[PlainFormat, tag("text")]
        | Annotated[PlainFormat, tag("json_object")]
        | Annotated[SchemaFormat, tag("json_schema")],
        by_type("text, json_object and json_schema"),
    ] = PlainFormat(type="text")


class ReasoningOptions(LenientBody):
    effort: str | None = Field(default=None, description="Any value but `none` turns thinking on.")


class ResponsesRequest(ConversationRequest, WithTools):
    model_config = example(input="What is the capital of France?", max_output_tokens=32)

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = Field(default=None, description="An alias of max_output_tokens.")
    tool_choice: Literal["auto", "none", "required"] | ToolChoiceObject = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled",
        description="`auto` drops the oldest turns of an input that is too long.",
    )
    include: Items[str] = Field(default=[])
    metadata: dict[str, Any] = Field(default={}, description="Echoed in the reply, and not stored.")
    client_metadata: dict[str, Any] = Field(default={}, description="Codex sends this.")

    unsupported: ClassVar[Unsupported] = {
        **ConversationRequest.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        "background": (False,),
        "top_logprobs": (0,),
    }
    id_prefix = "resp_"
    prompt_param = "input"
    _echo: dict[str, Any]
    _callable_tools: dict[str, CallableTool]

    @property
    def callable_tools(self) -> dict[str, CallableTool]:
        """Return the tools, keyed by the names that the model sees."""
        return self._callable_tools

    @property
    def echo(self) -> dict[str, Any]:
        """Return the request's keys that every reply repeats, already encoded as JSON."""
        return self._echo

    @property
    def is_from_codex(self) -> bool:
        return any(key.startswith("x-codex-") for key in self.client_metadata)

    def model_post_init(self, context: object) -> None:
        if self.max_output_tokens is None:
            self.max_output_tokens = self.max_tokens
        super().model_post_init(context)
        encode = msgspec.json.Encoder(enc_hook=_as_sent).encode
        self._echo = {key: msgspec.Raw(encode(getattr(self, key))) for key in _ECHOED}

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise field_error(None, "Ask /v1/chat/completions for logprobs")
        return include

    def to_chat(self) -> Chat:
        conversation = Conversation(self.prompt_param)
        if self.instructions:
            conversation.add_content("system", [self.instructions])
        items = [] if isinstance(self.input, str) else self.input
        if isinstance(self.input, str):
            conversation.add_content("user", [self.input])
        listed = list(flatten(self.tools))
        found: dict[str, CallableTool] = {}  # the tools that the client's searches returned
        for item in items:
            if isinstance(item, AdditionalTools):
                listed += flatten(item.tools)
                continue
            item.add_to(conversation)
            if isinstance(item, InputSearchOutput):
                found |= {tool.qualified_name: tool for tool in flatten(item.tools)}
        for tool in listed:
            found.pop(tool.qualified_name, None)
        tools, choice = apply_choice([*listed, *found.values()], self.tool_choice)
        self._callable_tools = {tool.qualified_name: tool for tool in tools}
        grammars = {tool.qualified_name: tool.input_grammar for tool in tools}
        effort = self.reasoning.effort
        return Chat(
            conversation.messages(),
            variables=self.chat_template_kwargs,
            tools=[tool.for_template() for tool in tools],
            deferred_tools=frozenset(found),
            tool_grammars={name: grammar for name, grammar in grammars.items() if grammar},
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=None if effort is None else effort != "none",
            may_drop_turns=self.truncation == "auto",
            images=conversation.images,
        )

    def to_sampling(self) -> SamplingParams:
        output, constraint = self.text.format, None
        if isinstance(output, SchemaFormat):
            constraint = json_schema(
                output.json_schema, "text.format.schema", strict=bool(output.strict)
            )
        elif output.type == "json_object":
            constraint = json_object("text.format")
        return self.sampling_params(self.max_output_tokens, constraint)

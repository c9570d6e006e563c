"""The objects in a Responses reply."""

from typing import Any, Literal

from msgspec import Raw, Struct

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputMessage(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[Any] = []


class OutputFunctionCall(Struct, tag="function_call", omit_defaults=True):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class OutputCustomCall(Struct, tag="custom_tool_call", omit_defaults=True):
    id: str
    status: Status
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class OutputSearchCall(Struct, tag="tool_search_call"):
    id: str
    status: Status
    call_id: str
    arguments: Raw
    execution: Literal["client"] = "client"


OutputCall = OutputFunctionCall | OutputCustomCall | OutputSearchCall
OutputItem = OutputMessage | OutputReasoning | OutputCall


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(Struct, tag="response", tag_field="object", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Status | Literal["failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: dict[str, str | None] | None = None
    error: dict[str, str] | None = None
    store: bool = False
    previous_response_id: None = None
    # The remaining keys echo the request.
    instructions: Raw
    max_output_tokens: Raw
    metadata: Raw
    parallel_tool_calls: Raw
    reasoning: Raw
    text: Raw
    tool_choice: Raw
    tools: Raw
    truncation: Raw
    temperature: float | None
    top_p: float | None

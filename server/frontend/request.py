"""What a caller asks for, in terms that belong to no protocol."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from server.core.config import Pooling
from server.frontend.grammar.constraint import Constraint


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The protocol has checked each range. The frontend checks whatever depends on the model."""

    n: int = 1
    max_new_tokens: int | None = None  # None runs to the end of the context
    min_new_tokens: int = 0
    seed: int | None = None
    # These five take the checkpoint's value, if it has one, when they are None.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    constraint: Constraint | None = None


class NamedTool(Struct, frozen=True):
    """A choice of the one tool to call."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class Chat(Struct, frozen=True):
    """Messages and tools are in transformers' form, as plain JSON values.

    A message has a `role` (system, user, assistant or tool) and a string as `content`. An
    assistant's may add `reasoning_content`, and `tool_calls`, each of them
    `{"id", "type": "function", "function": {"name", "arguments"}}`, where the arguments are an
    object or its JSON text. A tool's message names its call in `tool_call_id`.

    A tool is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`,
    of which the function needs only its name.
    """

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    variables: Mapping[str, object] = {}  # for the chat template
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # the template's switch; None leaves it at its default
    continue_final_message: bool = False  # overrides `add_generation_prompt`

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        """A model that must not call is shown no tool, so it has no reason to."""
        return () if self.tool_choice == "none" else self.tools


class Pair(NamedTuple):
    """Two texts, which the tokenizer joins in its own way."""

    first: str
    second: str


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """One prompt, to be continued `params.n` times. A batch is a list of these."""

    rid: str
    prompt: str | list[int] | Chat | Pair
    params: SamplingParams
    prompt_param: str = "prompt"  # the key to name in an error about the prompt
    logprobs: int | None = None  # how many alternatives; None reports no logprob at all
    prompt_logprobs_from: int | None = None  # the first prompt position to report
    token_ids_logprob: tuple[int, ...] = ()  # with `logprobs`: tokens to score at each position
    echo: bool = False  # report the prompt as text
    keep_last_tokens: int | None = None  # truncates the prompt; -1 keeps as many as fit
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    priority: int = 0  # orders the queue
    adapter: str = ""  # by name; otherwise the one that the model's name selects, if any
    adapter_id: int = 0  # the frontend fills it in
    pooling: Pooling | None = None  # asks for `SequenceState.pooled`, and for no token

"""A request as protocol-independent data, which routes build without knowing the model."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from server.core.config import Pooling
from server.frontend.grammar.constraint import Constraint

# A client cannot guess a mark, and no template filter changes digits.
_MARK_PREFIX = f"{int.from_bytes(os.urandom(8)):020}"
IMAGE_MARK = re.compile(f"({_MARK_PREFIX}[0-9]{{6}})")


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The route checks each value's range. The frontend checks what depends on the model."""

    n: int = 1
    max_new_tokens: int | None = None  # None generates to the end of the context
    min_new_tokens: int = 0
    max_thinking_tokens: int | None = None
    seed: int | None = None
    # For these seven, None selects the checkpoint's default.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    constraint: Constraint | None = None


class NamedTool(Struct, frozen=True):
    """A `tool_choice` that forces a call to one tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class ImageSource(Struct, frozen=True):
    number: int  # within its prompt, counting from 1
    url: str  # an HTTP URL, a data URL, or bare base64

    @property
    def mark(self) -> str:
        """Return the text that stands for the image in a message's content."""
        return f"{_MARK_PREFIX}{self.number:06}"

    def __repr__(self) -> str:
        return f"<image {self.number}>"  # This keeps the image out of logs.


class ImageUrl(NamedTuple):
    """An image among the texts of a message, before `join_content` numbers it."""

    url: str


def join_content(parts: Iterable[str | ImageUrl], images: list[ImageSource]) -> str:
    """Join a message's parts, and append its images to `images`. A newline separates two texts."""
    pieces, follows_text = [], False
    for part in parts:
        if isinstance(part, str):
            pieces += ["\n", part] if follows_text else [part]
        else:
            images.append(ImageSource(len(images) + 1, part.url))
            pieces.append(images[-1].mark)
        follows_text = isinstance(part, str)
    return "".join(pieces)


class Chat(Struct, frozen=True):
    """A conversation, with messages and tools as plain JSON values in transformers' format.

    A message has a `role` (system, user, assistant or tool) and a string `content`. An assistant
    message may add `reasoning_content` and `tool_calls`. Each call is
    `{"id", "type": "function", "function": {"name", "arguments"}}`, where `arguments` is an object
    or its JSON text. A tool message names its call in `tool_call_id`. The content of a user or tool
    message has the mark of each of its `images`.

    A tool is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`,
    in which only `name` is required.
    """

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    variables: Mapping[str, object] = {}  # passed to the chat template
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # the template's `enable_thinking`; None keeps its default
    continue_final_message: bool = False  # overrides `add_generation_prompt`
    # By function name: a Lark grammar or regex for the value of the function's one string parameter
    tool_grammars: Mapping[str, Constraint] = {}
    # The model may call these tools, but the template does not list them. A search's result
    # describes them instead, so finding a tool does not change the start of the prompt.
    deferred_tools: frozenset[str] = frozenset()
    may_drop_turns: bool = False  # drops the oldest turns of a chat that is too long
    images: Sequence[ImageSource] = ()

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        """Return the tools that the model may call."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def listed_tools(self) -> Sequence[Mapping[str, Any]]:
        """Return the tools to pass to the chat template."""
        deferred = self.deferred_tools
        return [tool for tool in self.offered_tools if tool["function"]["name"] not in deferred]

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def involves_tools(self) -> bool:
        history = ("tool_calls" in turn or "tool_call_id" in turn for turn in self.messages)
        return bool(self.tools) or self.forces_call or any(history)


class Pair(NamedTuple):
    """Two texts, which the tokenizer joins with its own pair template."""

    first: str
    second: str


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """One prompt, to be sampled `params.n` times. A batch is a list of these."""

    rid: str
    prompt: str | list[int] | Chat | Pair
    params: SamplingParams
    images: Sequence[ImageSource] = ()  # for the image tokens of a prompt that is not a chat
    prompt_param: str = "prompt"  # the key to name in an error about the prompt
    logprobs: int | None = None  # the number of alternatives; None reports no logprobs
    prompt_logprobs_from: int | None = None  # the first prompt position to report
    token_ids_logprob: tuple[int, ...] = ()  # with `logprobs`: tokens to score at each position
    echo: bool = False  # report the prompt as text
    keep_last_tokens: int | None = None  # truncates the prompt; -1 keeps as many as fit
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    priority: int = 0  # orders the queue
    adapter: str = ""  # a name; if empty, the request's model name may select an adapter
    adapter_id: int = 0  # set by the frontend
    pooling: Pooling | None = None  # requests `SequenceState.pooled` instead of tokens

    def sample_id(self, sample_index: int) -> str:
        return self.rid if self.params.n == 1 else f"{self.rid}_{sample_index}"

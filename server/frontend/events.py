"""What a sequence reports: `Started`, any number of deltas, then `Finished`.

A stream gets these as they happen. A whole reply gets the same ones at the end, deltas merged.
Only a chat reports reasoning and tool calls. Those and the text come in the order of the output,
so a call's arguments follow its start directly, and end at the next event that is not empty.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat

from msgspec import Struct, field

from server.core.protocol import PackedLogprobs, TokenLogprobs


class Stopped(Struct, tag="stop"):
    matched: int | str  # the stop token or string


class ReachedLength(Struct, tag="length"):
    length: int


class Aborted(Struct, tag="abort"):
    message: str


FinishReason = Stopped | ReachedLength | Aborted


class Tokens(Struct):
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)  # empty unless asked for

    def scores(self) -> Iterator[TokenLogprobs | None]:
        """One for each token. A prompt's first token has None, since nothing predicts it."""
        return chain(repeat(None, len(self.token_ids) - len(self.logprobs)), self.logprobs)

    def chosen_logprobs(self) -> Iterator[float | None]:
        """Like `scores`, without the alternatives."""
        return chain(repeat(None, len(self.token_ids) - len(self.logprobs)), self.logprobs.chosen())


class Started(Tokens):
    """The prompt: its text with `echo`, and its tokens from `prompt_logprobs_from` on."""


class TextDelta(Tokens):
    """The text can lag its tokens: part of a character or of a stop string is held back.

    The last of each batch of events carries its tokens, those of reasoning and of calls too. So
    the text may be empty.
    """


class ReasoningDelta(Struct):
    text: str


class ToolCallStarted(Struct):
    """The protocol gives the call an id in its own style."""

    index: int  # counts the sequence's calls from 0
    name: str


class ToolArgumentsDelta(Struct):
    """A call's deltas join to a JSON object.

    A call that breaks off comes back as text. Only a stream can have seen its start by then, and
    there its arguments stay unfinished.
    """

    index: int
    text: str


class Finished(Struct):
    reason: FinishReason
    called_tools: bool = False  # it stopped of its own accord, and waits for the calls' results


Delta = TextDelta | ReasoningDelta | ToolCallStarted | ToolArgumentsDelta
Event = Started | Delta | Finished

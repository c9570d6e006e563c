"""The events that a sequence reports: `Started`, any number of deltas, then `Finished`.

Every protocol builds its replies from these. A stream receives them as they happen, and a whole
reply receives them at the end, with the deltas merged. Only chats report reasoning and tool calls.
Events come in output order, so a call's arguments directly follow its start, and end at the next
non-empty event.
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
    logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)  # empty unless requested

    def scores(self) -> Iterator[TokenLogprobs | None]:
        """Yield each token's logprobs, or None for a prompt's first token, which has none."""
        return chain(repeat(None, len(self.token_ids) - len(self.logprobs)), self.logprobs)

    def chosen_logprobs(self) -> Iterator[float | None]:
        """Yield each token's own logprob, as `scores` does but without the alternatives."""
        return chain(repeat(None, len(self.token_ids) - len(self.logprobs)), self.logprobs.chosen())


class Started(Tokens):
    """Carries the prompt: its text with `echo`, and its tokens from `prompt_logprobs_from` on."""


class TextDelta(Tokens):
    """New text, which lags its tokens while a partial character or stop string is held back.

    The last `TextDelta` of each batch of events carries all of that batch's tokens, including those
    of reasoning and tool calls. Its text may therefore be empty.
    """


class ReasoningDelta(Struct):
    text: str


class ToolCallStarted(Struct):
    """Has no call id, because each protocol makes ids in its own format."""

    index: int  # numbers the sequence's calls from 0
    name: str


class ToolArgumentsDelta(Struct):
    """A fragment of a call's arguments. The fragments of one call join to a JSON object.

    An incomplete call is reported as text instead. A stream may already have seen the start of that
    call, whose arguments then stay unfinished.
    """

    index: int
    text: str


class Finished(Struct):
    reason: FinishReason
    called_tools: bool = False  # the model stopped by itself, and awaits the calls' results


Delta = TextDelta | ReasoningDelta | ToolCallStarted | ToolArgumentsDelta
SequenceEvent = Started | Delta | Finished

"""OpenAI's Completions API: `POST /v1/completions`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import ClassVar

from msgspec import UNSET, Struct
from pydantic import Field

from server.core.protocol import TokenLogprobs
from server.frontend.events import Finished, SequenceEvent, Started, Tokens
from server.frontend.sequence import SequenceState
from server.frontend.text.detokenizer import Detokenizer
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import lazy
from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import (
    Batch,
    Count,
    PromptIds,
    TopLogprobs,
    Unsupported,
    example,
    split_prompts,
)
from server.http.context import ServerContext
from server.http.protocols.openai import (
    FinishReason,
    OpenAIFormatter,
    OpenAIReply,
    OpenAIRequest,
    PromptLogprobs,
    PromptLogprobsRequest,
    TokenIdsOrUnset,
    finish_reason,
)


class CompletionRequest(PromptLogprobsRequest):
    model_config = example(prompt="The capital of France is", max_tokens=16, temperature=0)

    prompt: str | PromptIds | Batch[str] | Batch[PromptIds]
    max_tokens: Count | None = Field(default=16, description="null runs to the end of the context.")
    logprobs: TopLogprobs | None = Field(default=None, description="Alternatives for each token.")
    echo: bool = Field(default=False, description="Begin with the prompt, and its logprobs.")

    meaningful_nulls = frozenset({"max_tokens"})
    unsupported: ClassVar[Unsupported] = {
        **OpenAIRequest.unsupported,
        "suffix": ("",),
        "add_special_tokens": (True,),
    }


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    prompt_token_ids: TokenIdsOrUnset = UNSET
    token_ids: TokenIdsOrUnset = UNSET
    prompt_logprobs: PromptLogprobs = UNSET


async def completions(
    context: ServerContext, request: CompletionRequest
) -> PendingReply[OpenAIReply[CompletionChoice], OpenAIReply[CompletionChoice]]:
    """Continue one prompt or a batch, given as text or as token ids."""
    rid, params = request.reply_id("cmpl-"), request.sampling_params(request.max_tokens)
    requests = [
        request.generation_request(
            rid=rid,
            prompt=prompt,
            params=params,
            echo=request.echo,
            logprobs=request.logprobs,
            prompt_logprobs_from=0 if request.echo and request.logprobs is not None else None,
        )
        for prompt in split_prompts(request.prompt)[0]
    ]
    frontend = context.frontends.pick(request.model)
    return PendingReply(frontend, requests, _CompletionFormatter(request, rid), rid, request.stream)


class _CompletionFormatter(OpenAIFormatter):
    reply_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, rid: str) -> None:
        super().__init__(request, rid)
        self._request = request
        self._cursors: dict[int, _TextCursor] = {}  # by sequence index

    def choice(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> CompletionChoice:
        choice = CompletionChoice(sequence.index, "", None, None, token_ids=self.token_ids(()))
        parts: list[Tokens] = []
        for event in events:
            if isinstance(event, Finished):
                choice.finish_reason = finish_reason(event)
            elif isinstance(event, Tokens):
                choice.text += event.text
                # Without `echo`, the prompt's scores belong only in `prompt_logprobs`.
                is_hidden = isinstance(event, Started) and not self._request.echo
                parts.append(Started() if is_hidden else event)
                if isinstance(event, Started):
                    choice.prompt_token_ids = self.token_ids(sequence.prompt)
                else:
                    choice.token_ids = self.token_ids(event.token_ids)
        choice.prompt_logprobs = self.prompt_logprobs(sequence, events)
        if (alternatives := self._request.logprobs) is not None:
            count = sum(len(part.token_ids) for part in parts)
            tokens, tokenizer = [part.token_ids for part in parts], sequence.model.tokenizer
            scores = chain(*[part.scores() for part in parts])
            choice.logprobs = CompletionLogprobs(
                lazy(map(partial(_token_name, tokenizer), chain(*tokens)), count),
                lazy(chain(*[part.chosen_logprobs() for part in parts]), count),
                lazy(
                    map(partial(_top_logprobs, tokenizer, alternatives), chain(*tokens), scores),
                    count,
                    1 + alternatives,
                ),
                lazy(chain(*[self._offsets(sequence, part) for part in parts]), count),
            )
        return choice

    def chunk_choices(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> Iterable[object]:
        choice = self.choice(sequence, events)
        has_tokens = choice.logprobs or choice.token_ids or choice.prompt_token_ids
        return [choice] if choice.text or has_tokens or choice.finish_reason else []

    def _offsets(self, sequence: SequenceState, part: Tokens) -> Iterator[int]:
        if not isinstance(part, Started):
            return map(self._cursors[sequence.index].advance, part.token_ids)
        tokenizer, skip = sequence.model.tokenizer, self._request.skip_special_tokens
        self._cursors[sequence.index] = _TextCursor(tokenizer, len(part.text), skip)
        # A text prompt is echoed unchanged, so its special tokens count towards the offsets.
        as_text = isinstance(sequence.request.prompt, str)
        return map(_TextCursor(tokenizer, 0, skip and not as_text).advance, part.token_ids)


def _top_logprobs(
    tokenizer: Tokenizer, alternatives: int, token: int, scores: TokenLogprobs | None
) -> dict[str, float] | None:
    if scores is None:
        return None
    top: dict[str, float] = {}
    for logprob, candidate in (*scores.top[:alternatives], (scores.logprob, token)):
        top.setdefault(_token_name(tokenizer, candidate), logprob)
    return top


def _token_name(tokenizer: Tokenizer, token: int) -> str:
    # The names are keys of a dict, so partial characters must stay distinct: `\xe2`, not U+FFFD.
    return tokenizer.token_bytes(token).decode(errors="backslashreplace")


class _TextCursor:
    """Tracks the offset in the text at which each token begins."""

    def __init__(self, tokenizer: Tokenizer, offset: int, skip_special_tokens: bool) -> None:
        self._offset = offset
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)

    def advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.push(token))
        return start

"""Formats the replies and the streamed chunks of `POST /generate`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec import UNSET, Struct, UnsetType

from server.frontend.events import Finished, FinishReason, SequenceEvent, Started, TextDelta, Tokens
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import GrowingArray, lazy, one_at_a_time
from server.http.bodies.replies import StreamFormatter

_Entry = tuple[float | None, int, str | None]  # logprob, token id, text
_NO_PROMPT, _NO_OUTPUT = Started(), TextDelta()


class MetaInfo(Struct):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float
    weight_version: str
    input_token_logprobs: list[_Entry] | UnsetType = UNSET
    output_token_logprobs: list[_Entry] | UnsetType = UNSET
    input_top_logprobs: list[list[_Entry] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[_Entry] | None] | UnsetType = UNSET
    input_token_ids_logprobs: list[list[_Entry] | None] | UnsetType = UNSET
    output_token_ids_logprobs: list[list[_Entry] | None] | UnsetType = UNSET


_LOGPROB_LISTS = tuple(name for name in MetaInfo.__struct_fields__ if name.endswith("_logprobs"))


class GenerateReply(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET


class GenerateFormatter(StreamFormatter):
    def __init__(self, *, token_texts: bool, as_list: bool, incremental: bool) -> None:
        self._token_texts = token_texts
        self._as_list = as_list
        self._incremental = incremental
        self._streams: defaultdict[int, _CumulativeStream] = defaultdict(_CumulativeStream)

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        replies = (self._reply(sequence, sequence.take_events()) for sequence in sequences)
        return one_at_a_time(replies, len(sequences)) if self._as_list else next(replies)

    def chunks(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> Iterable[object]:
        chunk = self._reply(sequence, events)
        if self._as_list:
            chunk.index = sequence.index
        if not self._incremental:
            self._streams[sequence.index].accumulate(chunk)
            if chunk.meta_info.finish_reason is not None:
                del self._streams[sequence.index]
        return [chunk]

    def _reply(self, sequence: SequenceState, events: Sequence[SequenceEvent]) -> GenerateReply:
        started, delta, reason = _NO_PROMPT, _NO_OUTPUT, None
        for event in events:
            if isinstance(event, TextDelta):
                delta = event
            elif isinstance(event, Started):
                started = event
            elif isinstance(event, Finished):
                reason = event.reason
        meta = MetaInfo(
            id=sequence.id,
            finish_reason=reason,
            prompt_tokens=len(sequence.prompt),
            completion_tokens=sequence.completion_tokens,
            cached_tokens=sequence.cached_tokens,
            e2e_latency=sequence.latency,
            weight_version=sequence.weight_version,
        )
        if (num_top := sequence.request.logprobs) is not None:
            tokenizer = sequence.model.tokenizer if self._token_texts else None
            meta.input_token_logprobs = _chosen_logprobs(tokenizer, started)
            meta.output_token_logprobs = _chosen_logprobs(tokenizer, delta)
            # At each position, the ids of token_ids_logprob follow the top alternatives.
            num_scored = len(sequence.request.token_ids_logprob)
            width = num_top + num_scored
            if num_top:
                top = slice(-num_scored or None)
                meta.input_top_logprobs = _logprob_rows(tokenizer, started, top, width)
                meta.output_top_logprobs = _logprob_rows(tokenizer, delta, top, width)
            if num_scored:
                scored = slice(-num_scored, None)
                meta.input_token_ids_logprobs = _logprob_rows(tokenizer, started, scored, width)
                meta.output_token_ids_logprobs = _logprob_rows(tokenizer, delta, scored, width)
        return GenerateReply(delta.text, lazy(delta.token_ids, len(delta.token_ids)), meta)


def _chosen_logprobs(tokenizer: Tokenizer | None, part: Tokens) -> list[_Entry]:
    if not part.token_ids:
        return []
    entries = map(partial(_entry, tokenizer), part.chosen_logprobs(), part.token_ids)
    return lazy(entries, len(part.token_ids))


def _logprob_rows(
    tokenizer: Tokenizer | None, part: Tokens, columns: slice, width: int
) -> list[list[_Entry] | None]:
    """Select `columns` from the `width` logprobs that each position has."""
    if not part.token_ids:
        return []
    rows = (
        None if scores is None else [_entry(tokenizer, *pair) for pair in scores.top[columns]]
        for scores in part.scores()
    )
    return lazy(rows, len(part.token_ids), width)


def _entry(tokenizer: Tokenizer | None, logprob: float | None, token: int) -> _Entry:
    text = None if tokenizer is None else tokenizer.token_bytes(token).decode(errors="replace")
    return logprob, token, text


class _CumulativeStream:
    """Everything that has been sent for one sequence, which each later chunk repeats."""

    def __init__(self) -> None:
        self._text = ""
        self._output_ids = GrowingArray()
        self._logprobs: defaultdict[str, GrowingArray] = defaultdict(GrowingArray)

    def accumulate(self, chunk: GenerateReply) -> None:
        """Append the chunk's new output, and replace it in the chunk with the whole output."""
        self._text = chunk.text = self._text + chunk.text
        chunk.output_ids = self._output_ids.extend(chunk.output_ids)
        if (meta := chunk.meta_info).output_token_logprobs is not UNSET:
            for name in _LOGPROB_LISTS:
                if (entries := getattr(meta, name)) is not UNSET:
                    setattr(meta, name, self._logprobs[name].extend(entries))

"""What `POST /generate` answers, whole or as a stream."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import UNSET, Struct, UnsetType

from server.core.protocol import TokenLogprobs
from server.frontend.events import Event, Finished, FinishReason, Started, TextDelta, Tokens
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import GrowingArray, lazy, one_at_a_time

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


class GenerateFormat:
    def __init__(
        self, tokenizer: Tokenizer, *, token_texts: bool, many: bool, incremental: bool
    ) -> None:
        self._token_texts = token_texts
        self._tokenizer = tokenizer
        self._many = many
        self._incremental = incremental
        self._so_far: defaultdict[int, _SoFar] = defaultdict(_SoFar)

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        replies = (self._reply(sequence, sequence.take_events()) for sequence in sequences)
        return one_at_a_time(replies, len(sequences)) if self._many else next(replies)

    def chunks(self, sequence: SequenceState, events: Sequence[Event]) -> Iterable[object]:
        chunk = self._reply(sequence, events)
        if self._many:
            chunk.index = sequence.index
        if not self._incremental:
            self._so_far[sequence.index].accumulate(chunk)
            if chunk.meta_info.finish_reason is not None:
                del self._so_far[sequence.index]
        return [chunk]

    def last_chunks(self, sequences: Sequence[SequenceState]) -> Iterable[object]:
        return ()

    def _reply(self, sequence: SequenceState, events: Sequence[Event]) -> GenerateReply:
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
        if (count := sequence.request.logprobs) is not None:
            meta.input_token_logprobs = self._chosen(started)
            meta.output_token_logprobs = self._chosen(delta)
            named = len(sequence.request.token_ids_logprob)  # These follow the alternatives.
            if count:
                tops = slice(-named or None)
                meta.input_top_logprobs = self._rows(started, tops, count + named)
                meta.output_top_logprobs = self._rows(delta, tops, count + named)
            if named:
                rest = slice(-named, None)
                meta.input_token_ids_logprobs = self._rows(started, rest, count + named)
                meta.output_token_ids_logprobs = self._rows(delta, rest, count + named)
        return GenerateReply(delta.text, lazy(delta.token_ids, len(delta.token_ids)), meta)

    def _chosen(self, part: Tokens) -> list[_Entry]:
        if not part.token_ids:
            return []
        return lazy(map(self._entry, part.chosen_logprobs(), part.token_ids), len(part.token_ids))

    def _rows(self, part: Tokens, which: slice, width: int) -> list[list[_Entry] | None]:
        """Those entries at each position, which has `width` in all."""

        def row(scores: TokenLogprobs | None) -> list[_Entry] | None:
            return None if scores is None else [self._entry(*each) for each in scores.top[which]]

        return lazy(map(row, part.scores()), len(part.token_ids), width) if part.token_ids else []

    def _entry(self, logprob: float | None, token: int) -> _Entry:
        if not self._token_texts:
            return logprob, token, None
        return logprob, token, self._tokenizer.token_bytes(token).decode(errors="replace")


class _SoFar:
    """What a cumulative stream has sent for one sequence."""

    def __init__(self) -> None:
        self._text = ""
        self._output_ids = GrowingArray()
        self._logprobs: defaultdict[str, GrowingArray] = defaultdict(GrowingArray)

    def accumulate(self, chunk: GenerateReply) -> None:
        """Take in what is new in `chunk`, and make it cumulative."""
        self._text = chunk.text = self._text + chunk.text
        chunk.output_ids = self._output_ids.extend(chunk.output_ids)
        if (meta := chunk.meta_info).output_token_logprobs is not UNSET:
            for name in _LOGPROB_LISTS:
                if (entries := getattr(meta, name)) is not UNSET:
                    setattr(meta, name, self._logprobs[name].extend(entries))

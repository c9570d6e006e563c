"""SGLang's native API: `POST /generate`."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field, model_validator

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.events import Finished, FinishReason, SequenceEvent, Started, TextDelta, Tokens
from server.frontend.request import GenerationRequest, ImageSource, SamplingParams
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import GrowingArray, lazy, one_at_a_time
from server.http.bodies.replies import PendingReply, StreamFormatter
from server.http.bodies.schemas import (
    OPENAI_SPELLINGS,
    Batch,
    CacheSalt,
    Count,
    Items,
    LenientBody,
    ModelName,
    Priority,
    PromptIds,
    Rid,
    SamplingFields,
    Seed,
    TokenIds,
    TopLogprobs,
    Unsupported,
    cache_namespace,
    example,
    field_error,
    split_prompts,
)
from server.http.context import ServerContext

_Item = TypeVar("_Item")
_Entry = tuple[float | None, int, str | None]  # logprob, token id, text
_ScoredIds = Annotated[TokenIds, Field(max_length=limits.TOP_LOGPROBS)]
_NO_PROMPT, _NO_OUTPUT = Started(), TextDelta()


class GenerateSamplingParams(SamplingFields):
    max_new_tokens: Count | None = Field(
        default=128, description="null runs to the end of the context."
    )
    min_new_tokens: Count = 0
    sampling_seed: Seed | None = None
    stream_interval: Count = Field(default=1, description="A hint: tokens are sent as generated.")
    spaces_between_special_tokens: bool = Field(
        default=True, description="As with any fast tokenizer in SGLang, no space is ever added."
    )

    meaningful_nulls = frozenset({"max_new_tokens"})
    unsupported: ClassVar[Unsupported] = {
        "structural_tag": ("",),
        "stop_regex": ([], ""),
        "beam_width": (1,),
        "custom_params": ({},),
    }

    def to_sampling(self, max_thinking_tokens: int | None) -> SamplingParams:
        return self.to_params(
            max_new_tokens=self.max_new_tokens,
            min_new_tokens=self.min_new_tokens,
            max_thinking_tokens=max_thinking_tokens,
            seed=self.sampling_seed,
            model_defaults=False,
        )

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise field_error("min_new_tokens", "Input should be at most max_new_tokens")
        return self


# Maps each sampling key, in any protocol's spelling, to its name in `sampling_params`.
_SAMPLING_KEYS = {
    **{key: key for key in (*GenerateSamplingParams.model_fields, "structural_tag", "stop_regex")},
    **{spelling: key for key, spelling in OPENAI_SPELLINGS.items()},
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "stop_sequences": "stop",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "ebnf",
}


class GenerateRequest(LenientBody):
    model_config = example(
        text="The capital of France is", sampling_params={"temperature": 0, "max_new_tokens": 16}
    )

    model: ModelName = None
    text: str | Batch[str] | None = None
    input_ids: PromptIds | Batch[PromptIds] | None = None
    image_data: str | Items[str | Items[str] | None] = Field(
        default=[], description="Base64 or URLs, one for each image token of the prompt."
    )
    sampling_params: GenerateSamplingParams | Batch[GenerateSamplingParams] = Field(
        default_factory=GenerateSamplingParams
    )
    stream: bool = False
    rid: Rid | Batch[Rid] | None = Field(default=None, description="A name to give /abort_request.")
    max_thinking_tokens: Count | None = Field(default=None, description="Ends the reasoning.")
    return_logprob: bool = False
    logprob_start_len: int = Field(
        default=-1,
        ge=-1,
        description="The first prompt position to report; -1 reports the output only.",
    )
    top_logprobs_num: TopLogprobs = 0
    token_ids_logprob: _ScoredIds | Batch[_ScoredIds] = Field(
        default=[], description="Tokens to score at each position."
    )
    return_text_in_logprobs: bool = False
    cache_salt: CacheSalt | Batch[CacheSalt] = Field(
        default="", description="Isolates the prefix cache."
    )
    extra_key: CacheSalt | Batch[CacheSalt] = Field(
        default="", description="Acts as a second cache_salt."
    )
    priority: Priority = 0
    lora_path: str | Batch[str | None] = Field(default="", description="A loaded LoRA adapter.")

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        (
            *("lora_id", "video_data", "audio_data", "input_embeds"),
            *("custom_logit_processor", "session_params"),
            *("return_hidden_states", "return_routed_experts", "return_entropy"),
        ),
        (False, "", [], {}),
    )
    misplaced: ClassVar[Mapping[str, str]] = {
        key: f"Put it in sampling_params, as {name}" for key, name in _SAMPLING_KEYS.items()
    }

    @model_validator(mode="before")
    @classmethod
    def _no_other_sampling_objects(cls, data: Any) -> Any:
        """Refuse the objects in which TGI's and OpenAI's clients send sampling keys."""
        match data:
            case {"parameters": dict(parameters)} if parameters.keys() & _SAMPLING_KEYS:
                raise field_error("parameters", "Put its keys in sampling_params")
            case {"response_format": {"type": "json_object" | "json_schema"}}:
                raise field_error("response_format", "Put a json_schema in sampling_params")
        return data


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


async def generate(
    context: ServerContext, request: GenerateRequest
) -> PendingReply[GenerateReply | list[GenerateReply], GenerateReply]:
    """Continue one prompt or a batch, given as text or as token ids."""
    param, prompts, is_batch = text_or_input_ids(request.text, request.input_ids)
    requests = _generation_requests(request, param, prompts, is_batch)
    formatter = _GenerateFormatter(
        token_texts=request.return_text_in_logprobs,
        as_list=is_batch or requests[0].params.n > 1,
        incremental=context.options.incremental_streaming_output,
    )
    rid = request.rid if isinstance(request.rid, str) else None
    frontend = context.frontends.pick(request.model)
    return PendingReply(frontend, requests, formatter, rid, request.stream)


def text_or_input_ids(
    text: str | list[str] | None, input_ids: list[int] | list[list[int]] | None
) -> tuple[str, list[str | list[int]], bool]:
    """Return the key that holds the prompts, the prompts, and whether they are a batch."""
    if text is not None and input_ids is None:
        return "text", *split_prompts(text)
    if input_ids is not None and text is None:
        return "input_ids", *split_prompts(input_ids)
    raise InvalidRequestError("text", "Give either text or input_ids.")


def _generation_requests(
    request: GenerateRequest, param: str, prompts: list[str | list[int]], is_batch: bool
) -> list[GenerationRequest]:
    for key in ("top_logprobs_num", "token_ids_logprob"):
        if getattr(request, key) and not request.return_logprob:
            raise InvalidRequestError(key, f"{key} needs return_logprob.")
    count, rid = len(prompts), request.rid or os.urandom(16).hex()
    if isinstance(rid, str) and is_batch:
        rid = [f"{rid}_{index}" for index in range(count)]
    rids = _per_prompt("rid", rid, count)
    if len(set(rids)) < count:
        raise InvalidRequestError("rid", "Each prompt of a batch needs its own rid.")
    params: list[SamplingParams]
    budget = request.max_thinking_tokens
    if isinstance(sampling := request.sampling_params, list):
        params = _per_prompt(
            "sampling_params", [item.to_sampling(budget) for item in sampling], count
        )
    else:
        params = [sampling.to_sampling(budget)] * count
    id_lists, has_list_per_prompt = split_prompts(request.token_ids_logprob)
    if not has_list_per_prompt:
        id_lists *= count
    scored_ids: list[Any] = _per_prompt("token_ids_logprob", id_lists, count)
    salts = _per_prompt("cache_salt", request.cache_salt, count)
    extra_keys = _per_prompt("extra_key", request.extra_key, count)
    adapters: list[str | None] = _per_prompt("lora_path", request.lora_path, count)
    images = _images_per_prompt(request.image_data, count, is_batch)
    scores_prompt = request.return_logprob and request.logprob_start_len >= 0
    return [
        GenerationRequest(
            rid=rids[index],
            prompt=prompt,
            images=images[index],
            prompt_param=param,
            params=params[index],
            logprobs=request.top_logprobs_num if request.return_logprob else None,
            prompt_logprobs_from=request.logprob_start_len if scores_prompt else None,
            token_ids_logprob=tuple(scored_ids[index]),
            cache_salt=cache_namespace(salts[index], extra_keys[index]),
            priority=request.priority,
            adapter=adapters[index] or "",
        )
        for index, prompt in enumerate(prompts)
    ]


def _images_per_prompt(
    image_data: str | list[str | list[str] | None], count: int, is_batch: bool
) -> list[list[ImageSource]]:
    """Read a list as one prompt's images or, in a batch, as one entry for each prompt."""
    entries: list[str | list[str] | None]
    if not image_data:
        entries = [None] * count
    elif isinstance(image_data, str):
        entries = [image_data] * count
    elif not is_batch and all(isinstance(entry, str) for entry in image_data):
        entries = [cast("list[str]", image_data)]
    else:
        entries = _per_prompt("image_data", image_data, count)
    urls = ([entry] if isinstance(entry, str) else entry or [] for entry in entries)
    return [list(starmap(ImageSource, enumerate(prompt_urls, 1))) for prompt_urls in urls]


def _per_prompt(param: str, value: _Item | list[_Item], count: int) -> list[_Item]:
    values = value if isinstance(value, list) else [value] * count
    if len(values) != count:
        raise InvalidRequestError(param, f"{param} has {len(values)} entries for {count} prompts.")
    return values


class _GenerateFormatter(StreamFormatter):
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

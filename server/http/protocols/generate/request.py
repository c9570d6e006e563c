"""The body of `POST /generate`, and its conversion to one request for each prompt."""

import os
from collections.abc import Mapping
from itertools import starmap
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import Field, model_validator

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.request import GenerationRequest, ImageSource, SamplingParams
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

_Item = TypeVar("_Item")
_ScoredIds = Annotated[TokenIds, Field(max_length=limits.TOP_LOGPROBS)]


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


def generation_requests(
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

"""Reads the keys that we use from the tokenizer's, the model's and the generation configs."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from server.files import parse, read_json, text_model_keys

logger = logging.getLogger(__name__)

_Config = TypeVar("_Config", bound=Struct)
_SAMPLING = {
    "temperature": Annotated[float, Meta(ge=0)],
    "top_p": Annotated[float, Meta(gt=0, le=1)],
    "top_k": Annotated[int, Meta(ge=-1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "repetition_penalty": Annotated[float, Meta(gt=0)],
}
# Keys that change the output of transformers' generate() but not ours, with their neutral values.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "min_length", "min_new_tokens")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_h", "exponential_decay_length_penalty", "forced_eos_token_id")),
    **dict.fromkeys(("force_words_ids", "dola_layers", "token_healing", "watermarking_config")),
}


class _EndTokens(Struct):
    eos_token_id: int | list[int] = []


class ModelKeys(Struct):
    """The keys of config.json that select the tokenizer class."""

    model_type: str = ""
    tokenizer_class: str | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    chat_template: str | list[NamedTemplate] | None = None
    tokenizer_class: str | None = None
    legacy: bool | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    split_special_tokens: bool = False


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_optional(path: Path, kind: type[_Config]) -> _Config:
    """Parse a JSON file, treating a missing file as an empty one."""
    return parse(read_optional_json(path), kind, path)


def read_end_token_ids(folder: Path, config_overrides: Mapping[str, object]) -> set[int]:
    keys = text_model_keys(read_optional_json(path := folder / "config.json"))
    model = parse(keys | text_model_keys(config_overrides), _EndTokens, path)
    generation = read_optional(folder / "generation_config.json", _EndTokens)
    values = model.eos_token_id, generation.eos_token_id
    return {id for value in values for id in ([value] if isinstance(value, int) else value)}


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """Read the sampling defaults. Only warn of invalid ones, since transformers saves those too."""
    if not (path := folder / "generation_config.json").exists():
        path = folder / "config.json"  # Older checkpoints keep these keys here.
    stored, defaults = read_optional_json(path), {}
    if stored.get("top_k") == 0:  # In transformers, 0 means no limit.
        del stored["top_k"]
    for name, kind in _SAMPLING.items():
        if stored.get(name) is not None:
            try:
                defaults[name] = msgspec.convert(stored[name], kind, strict=False)
            except msgspec.ValidationError as error:
                logger.warning("%s in %s is ignored: %s", name, path, error)
    if stored.get("do_sample") is False:  # transformers then ignores the temperature
        defaults["temperature"] = 0.0
    ignored = [key for key in _NOT_APPLIED if stored.get(key) and stored[key] != _NOT_APPLIED[key]]
    if ignored:
        logger.warning("These keys of %s are not applied: %s", path, ", ".join(ignored))
    return defaults

"""Reads a checkpoint's sampling defaults and end tokens, for `load_tokenizer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from server.errors import LaunchError
from server.files import parse, text_model_keys
from server.frontend.text.configs import read_optional_json

_SAMPLING = {
    "temperature": Annotated[float, Meta(ge=0)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": Annotated[int, Meta(ge=-1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
}
_PENALTIES = {
    "repetition_penalty": Annotated[float, Meta(gt=0)],
    "presence_penalty": Annotated[float, Meta(ge=-2, le=2)],
    "frequency_penalty": Annotated[float, Meta(ge=-2, le=2)],
}
# Keys that change the output of transformers' generate(), with the values that leave it alone.
_NOT_APPLIED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("penalty_alpha", "min_new_tokens", "token_healing"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("stop_strings", "force_words_ids", "sequence_bias"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
    "min_length": (0, 1),  # It counts the prompt too.
}
_NOT_APPLIED_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_KEYS = {"do_sample", *_SAMPLING, *_PENALTIES, *_NOT_APPLIED, *_NOT_APPLIED_SAMPLING}


class GenerationDefaults(Struct, frozen=True):
    sampling: Mapping[str, float] = {}
    end_token_ids: frozenset[int] = frozenset()  # besides those of config.json and the tokenizer


class _EndTokens(Struct):
    eos_token_id: int | list[int] = []


def read_config_end_tokens(folder: Path, overrides: Mapping[str, object]) -> frozenset[int]:
    keys = text_model_keys(read_optional_json(path := folder / "config.json"))
    return _end_token_ids(keys | text_model_keys(overrides), path)


def read_generation_defaults(
    folder: Path, overrides: Mapping[str, object], *, generates: bool
) -> GenerationDefaults | None:
    """Return None if the folder has no defaults. Only a model that `generates` uses its keys."""
    if (path := folder / "generation_config.json").exists():
        end_token_ids = _end_token_ids(stored := read_optional_json(path), path)
    else:  # Older checkpoints keep these keys in config.json.
        end_token_ids, stored = frozenset(), read_optional_json(path := folder / "config.json")
        if all(stored.get(key) is None for key in _KEYS):
            return None
    stored |= {key: value for key, value in overrides.items() if key in _KEYS}
    return GenerationDefaults(_sampling_defaults(stored, path) if generates else {}, end_token_ids)


def _end_token_ids(keys: dict[str, Any], path: Path) -> frozenset[int]:
    ids = parse(keys, _EndTokens, path).eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids)


def _sampling_defaults(stored: dict[str, Any], path: Path) -> dict[str, float]:
    """Return the defaults, and refuse a key that would change replies but cannot be applied."""
    is_greedy = stored.get("do_sample") is False
    neutral_values = _NOT_APPLIED if is_greedy else _NOT_APPLIED | _NOT_APPLIED_SAMPLING
    faults = {
        key: "this server does not apply it"
        for key, neutral in neutral_values.items()
        if stored.get(key) not in (None, *neutral)
    }
    defaults = {}
    for key, kind in (_SAMPLING | _PENALTIES).items():
        if stored.get(key) is None or (key == "top_k" and stored[key] == 0):  # 0 means no limit
            continue
        try:
            defaults[key] = msgspec.convert(stored[key], kind, strict=False)
        except msgspec.ValidationError as error:
            if not (is_greedy and key in _SAMPLING):  # transformers ignores those too
                faults[key] = str(error)
    if faults:
        reasons = "; ".join(f"{key} ({reason})" for key, reason in faults.items())
        cleared = msgspec.json.encode(dict.fromkeys(faults)).decode()
        raise LaunchError(
            f"{path} has keys that would change the replies, and that cannot be used: {reasons}. "
            f"To serve the model without them, give --json-model-override-args '{cleared}', "
            "merged into one object with any overrides that you already give."
        )
    return defaults | {"temperature": 0.0} if is_greedy else defaults

"""Reads `adapter_config.json`: each module's rank and scale, and the features to refuse."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from server.errors import LaunchError
from server.files import parse, read_json

T = TypeVar("T")

MERGE = "Merge the adapter into its base model (PEFT's merge_and_unload), and serve the result."
# Keys that make an adapter more than a low-rank product, and the feature that each turns on.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "trainable_token_indices": "new rows of the embedding",
    "lora_bias": "a bias in B",
    "layer_replication": "more layers than the base model has",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
}
# These methods subtract the initial adapter from the base weights, so it fits no other weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class AdapterConfig(Struct, frozen=True):
    """The defaults are PEFT's."""

    r: Annotated[int, Meta(ge=1)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    base_model_name_or_path: str = ""
    target_modules: list[str] | str = ""
    exclude_modules: list[str] | str = ""
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def pattern_key(self, module: str) -> str:
        """Return the name by which PEFT looks up a linear layer's rank and alpha."""
        weight = f"{module}.weight"
        is_parameter = any(f".{weight}".endswith(f".{name}") for name in self.target_parameters)
        return weight if is_parameter else module

    def saves(self, module: str) -> bool:
        """Return True if `modules_to_save` names the embedding or the head."""
        return any(name.rpartition(".")[2] == module for name in self.modules_to_save)

    def rank(self, module: str) -> int:
        """Return the rank of a module, given its name in the model that PEFT wrapped."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_in_every_layer(self) -> list[str]:
        is_narrowed = self.exclude_modules or self.layers_to_transform is not None
        return [] if is_narrowed or isinstance(self.target_modules, str) else self.target_modules


def read_adapter_config(path: Path) -> AdapterConfig:
    content = read_json(path)
    if (kind := str(content.get("peft_type") or "LORA")).upper() != "LORA":
        raise LaunchError(f"{path} has the peft_type {kind}, and only LORA is supported. {MERGE}")
    for key, meaning in _UNSUPPORTED.items():
        if content.get(key):
            raise LaunchError(f"{path} sets {key}, for {meaning}, which is not supported. {MERGE}")
    if (method := str(content.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
        raise LaunchError(
            f"{path} has init_lora_weights {method}, which changes the base model's weights. Save "
            "the adapter with path_initial_model_for_weight_conversion. Or, if it is served on the "
            "changed weights, set init_lora_weights to true."
        )
    config = parse(content, AdapterConfig, path)
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        try:
            _compile(pattern)
        except re.error as error:
            raise LaunchError(
                f"{path} has the pattern {pattern!r}, which is not a regular expression: {error}."
            ) from error
    return config


def _first_match(patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if _compile(key).match(module)), default)


def _compile(pattern: str) -> re.Pattern[str]:
    """As in PEFT, match the end of a module's name, starting at a dot or at the beginning."""
    return re.compile(rf"(.*\.)?({pattern})$")

"""Refuses options that the model's config rules out. `resolve` calls this before planning."""

import json
from collections.abc import Sequence
from pathlib import Path

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.options import CheckpointOptions
from server.core.config import ModelConfig, shard
from server.errors import LaunchError
from server.layers.quantization.registry import MODULES

_ALIASES = {"modelopt_fp8": "modelopt", "modelopt_fp4": "modelopt"}


def check_options(options: CheckpointOptions, stored: StoredConfig) -> None:
    _check_quantization(options.quantization, stored)
    if stored.unapplied_keys and not options.is_draft:
        raise _unapplied_error(stored, options)
    if options.must_pool and stored.task is None and not options.is_draft:
        raise LaunchError(
            f"--runner pooling is for an embedding model or a reranker, and {stored.path} "
            "describes neither. Add --is-embedding, or a reranker's classifier_from_token in "
            "--hf-overrides, or leave --runner out."
        )
    model = stored.model
    if options.context_length and options.context_length > model.max_positions:
        remedy = "Lower it, or add RoPE scaling with --rope-scaling."
        if key := stored.context_key:
            remedy = (
                f"{key} takes effect there, and is not supported. Lower --context-length, or "
                f"{_how_to_clear([key], options)}."
            )
        raise LaunchError(
            f"--context-length {options.context_length} is past the {model.max_positions} "
            f"positions of {stored.path}. {remedy}"
        )
    if not _can_split(model, options.tp_size):
        sizes = [str(size) for size in range(1, 65) if _can_split(model, size)]
        linear = f"{net.key_heads} delta-net key heads, " if (net := model.delta_net) else ""
        raise LaunchError(
            f"--tp-size {options.tp_size} cannot split the {linear}{model.num_heads} query heads "
            f"and {model.num_kv_heads} KV heads of {stored.path}. Use one of {', '.join(sizes)}."
        )


def check_adapter_beside_weights(options: CheckpointOptions) -> None:
    """Refuse to serve only the base of a folder that also has an adapter, unless that is meant."""
    model, listed = options.model_path, options.lora.paths.values() if options.lora else ()
    is_listed = Path(model).resolve() in (Path(path).resolve() for path in listed)
    if not (is_listed or options.is_draft or "adapter_config" in options.config_overrides):
        raise LaunchError(
            f"{model} has adapter_config.json beside its weights, and that LoRA adapter would not "
            f"be applied. Serve it with --lora-paths NAME={model}. If it is already merged, remove "
            f"the file, or {_how_to_clear(['adapter_config'], options)}."
        )


def _unapplied_error(stored: StoredConfig, options: CheckpointOptions) -> LaunchError:
    keys, family = stored.unapplied_keys, stored.model.model_type
    cause = f"sets {', '.join(keys)}, which would change the results and cannot be applied."
    if "auto_map" in keys:
        cause += " auto_map names custom code, which is never run."
    if custom := [key for key in stored.custom_keys if key not in keys]:
        cause += f" That code may read {', '.join(custom)}."
    return LaunchError(
        f"{stored.path} {cause} To run it as a standard {family} model, "
        f"{_how_to_clear(keys, options)}."
    )


def _how_to_clear(keys: Sequence[str], options: CheckpointOptions) -> str:
    """Include the overrides that are already given, since a second flag replaces the first."""
    overrides = options.config_overrides | dict.fromkeys(keys)
    return f"give --json-model-override-args '{json.dumps(overrides)}'"


def _can_split(model: ModelConfig, size: int) -> bool:
    widths = [model.vocab_size, model.intermediate_size]
    if experts := model.experts:
        widths += filter(None, (experts.width, experts.shared_width))
    last_shards = (shard(width, size - 1, size) for width in widths)
    return (
        model.num_heads % size == 0
        and (model.num_kv_heads % size == 0 or size % model.num_kv_heads == 0)
        and (model.delta_net is None or model.delta_net.key_heads % size == 0)
        and all(start < stop for start, stop in last_shards)
    )


def _check_quantization(flag: str | None, stored: StoredConfig) -> None:
    method = stored.quantization.method if stored.quantization else None
    # vLLM's names for its kernels, such as awq_marlin, describe the same files.
    named = flag and _ALIASES.get(flag, flag.removesuffix("_marlin"))
    if named is None or named == method:
        return
    if named not in MODULES:
        raise LaunchError(
            f"--quantization {flag} is not supported. Leave it out, or use one of "
            f"{', '.join(MODULES)}."
        )
    raise LaunchError(
        f"--quantization {flag} does not match the weights of {stored.path.parent}, which are "
        f"{f'in {method}' if method else 'not quantized'}. Leave the flag out."
    )

"""Checks the options against the model's config."""

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.options import CheckpointOptions
from server.core.config import ModelConfig, shard
from server.errors import LaunchError
from server.layers.quantization import MODULES


def check_options(options: CheckpointOptions, stored: StoredConfig) -> None:
    _check_quantization(options.quantization, stored)
    _check_context(options.context_length, stored)
    model = stored.model
    if not _can_split(model, options.tp_size):
        sizes = [str(size) for size in range(1, 65) if _can_split(model, size)]
        linear = f"{net.key_heads} delta-net key heads, " if (net := model.delta_net) else ""
        raise LaunchError(
            f"--tp-size {options.tp_size} cannot split the {linear}{model.num_heads} query heads "
            f"and {model.num_kv_heads} KV heads of {stored.path}. Use one of {', '.join(sizes)}."
        )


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


def _check_quantization(asked: str | None, stored: StoredConfig) -> None:
    method = stored.quantization.method if stored.quantization else None
    # vLLM's names for its own kernels mean the same files.
    named = asked and asked.removesuffix("_marlin").replace("modelopt_fp8", "modelopt")
    if named is None or named == method:
        return
    if named not in MODULES:
        raise LaunchError(
            f"--quantization {asked} is not supported. Leave it out, or use one of "
            f"{', '.join(MODULES)}."
        )
    raise LaunchError(
        f"--quantization {asked} does not match the weights of {stored.path.parent}, which are "
        f"{f'in {method}' if method else 'not quantized'}. Leave the flag out."
    )


def _check_context(asked: int | None, stored: StoredConfig) -> None:
    positions = stored.model.max_positions
    if asked and asked > positions:
        raise LaunchError(
            f"--context-length {asked} is past the {positions} positions of {stored.path}. "
            "Lower it, or add RoPE scaling with --rope-scaling."
        )

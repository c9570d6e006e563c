"""Refuses options that the model's config rules out. `resolve` calls this before planning."""

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.options import CheckpointOptions
from server.core.config import ModelConfig, shard
from server.errors import LaunchError
from server.layers.quantization.registry import MODULES


def check_options(options: CheckpointOptions, stored: StoredConfig) -> None:
    _check_quantization(options.quantization, stored)
    model = stored.model
    if options.context_length and options.context_length > model.max_positions:
        raise LaunchError(
            f"--context-length {options.context_length} is past the {model.max_positions} "
            f"positions of {stored.path}. Lower it, or add RoPE scaling with --rope-scaling."
        )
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


def _check_quantization(flag: str | None, stored: StoredConfig) -> None:
    method = stored.quantization.method if stored.quantization else None
    # vLLM's names for its kernels, such as awq_marlin, describe the same files.
    named = flag and flag.removesuffix("_marlin").replace("modelopt_fp8", "modelopt")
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

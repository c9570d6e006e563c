"""Finds the keys of `config.json` that would change a model's results, but are not applied."""

from collections.abc import Iterator
from typing import Any

from server.core.config import ModelConfig

# The value at which each key has no effect. Most belong to a derived model's custom code.
_NEUTRAL = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "no_rope_layers": [],
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), 0),
    **dict.fromkeys(("logit_scale", "logits_scaling", "scale_emb", "scale_depth"), 1),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "attention_multiplier"), 1),
}


def ignored_keys(content: dict[str, Any], model: ModelConfig) -> Iterator[str]:
    """Yield a warning for each such key. The caller puts the file's name before it."""
    if keys := [key for key, value in _NEUTRAL.items() if content.get(key) not in (None, value)]:
        yield f"sets {', '.join(keys)}, which is not applied: results may differ from the authors'"
    if "AutoModelForCausalLM" in _block(content, "auto_map"):
        yield f"names custom code in auto_map, which is never run. It runs as {model.model_type}"

    dual_chunks = _block(content, "dual_chunk_attention_config")
    lengths = {
        "dual_chunk_attention_config": dual_chunks.get("chunk_size"),
        "attention_chunk_size": content.get("attention_chunk_size"),
        "sliding_window": content.get("sliding_window") if model.model_type == "llama" else None,
    }
    for key, length in lengths.items():
        if isinstance(length, int) and 0 < length < model.max_positions:
            yield f"sets {key}, which is not applied: that matters past {length} tokens"

    scaling, parameters = _block(content, "rope_scaling"), _block(content, "rope_parameters")
    if scaling and parameters and scaling != parameters:
        yield (
            "has both rope_scaling and rope_parameters. rope_scaling is used, with a "
            f"theta of {model.rope.theta:g}. Keep one of them: transformers ignores rope_parameters"
        )
    used = scaling or parameters
    if (used.get("rope_type") or used.get("type")) == "dynamic":
        yield f"has dynamic RoPE, which is served only within its {model.max_positions} positions"


def _block(content: dict[str, Any], key: str) -> dict[str, Any]:
    return block if isinstance(block := content.get(key), dict) else {}

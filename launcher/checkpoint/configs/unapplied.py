"""Finds the keys of `config.json` that would change a model's results, but that we do not apply.

`read_config` shortens the context for those that matter only past some length, and `check_options`
refuses the rest.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from server.core.config import ModelConfig

_CUSTOM_MODELS = {"AutoModelForCausalLM", "AutoModelForImageTextToText"}
# The keys that transformers saves for our families. Only custom code gives others a meaning.
_STANDARD = (
    r"_\w+|(num|max|linear|mtp|moe|mlp|router|output|attention|vision|hidden)_\w+"
    r"|\w+_(token_id|size|version)|architectures|auto_map|model_type|(torch_)?dtype|head_dim"
    r"|rope_(theta|scaling|parameters)|(use_)?sliding_window|layer_types|rms_norm_eps|use_cache"
    r"|tie_word_embeddings|initializer_range|pretraining_tp|quantization_config|norm_topk_prob"
    r"|decoder_sparse_step|partial_rotary_factor|full_attention_interval"
)


class ContextLimit(NamedTuple):
    length: int
    key: str


def unapplied_keys(content: Mapping[str, Any], model: ModelConfig) -> tuple[str, ...]:
    """Return the keys that change the results at any length, and `auto_map` if it names a model.

    Custom code can differ from the family in ways that no key shows, such as its attention mask.
    """
    neutral = _neutral_values(model)
    keys = [key for key in neutral if content.get(key) not in (None, *neutral[key])]
    rope = _rope_block(content)
    if rope.get("alpha") not in (None, 1) or rope.get("extrapolation_factor") not in (None, 1):
        keys.append("rope_scaling" if content.get("rope_scaling") else "rope_parameters")
    keys += [key for key, length in _longest_exact_contexts(content, model).items() if length < 1]
    if _CUSTOM_MODELS & _block(content, "auto_map").keys():
        keys.append("auto_map")
    return tuple(keys)


def custom_keys(content: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys that only a model's custom code can read, to name them in an error."""
    return tuple(
        key for key, value in content.items() if value and not re.fullmatch(_STANDARD, key)
    )


def context_limit(content: Mapping[str, Any], model: ModelConfig) -> ContextLimit | None:
    """Return the length up to which the results are exact, if that is less than the context."""
    limits = (
        ContextLimit(length, key) for key, length in _longest_exact_contexts(content, model).items()
    )
    return min((limit for limit in limits if 0 < limit.length < model.max_positions), default=None)


def _neutral_values(model: ModelConfig) -> dict[str, tuple[object, ...]]:
    """Map keys of related architectures to the values with which they equal `model`."""
    switches = ("use_bidirectional_attention", "rope_interleaved", "alibi", "use_parallel_residual")
    caps = ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "swiglu_limit")
    factors = ("logit_scale", "logits_scaling", "scale_emb", "rope_ratio", "routed_scaling_factor")
    return {
        **dict.fromkeys((*switches, *caps), (0,)),
        **dict.fromkeys((*factors, "embedding_multiplier", "residual_multiplier"), (1,)),
        **dict.fromkeys(("rotary_pct", "rope_pct"), (model.rope.fraction,)),
        "is_causal": (True,),
        "no_rope_layers": ([], [1] * model.num_layers),
        "scale_depth": (model.num_layers**0.5,),
        "dim_model_base": (model.hidden_size,),
        "attention_multiplier": (model.head_dim**-0.5,),
        "query_pre_attn_scalar": (model.head_dim,),
        "use_qk_norm": (model.qk_norm,),
        "scoring_func": ("softmax",),
        "output_gate_type": ("swish", "silu"),
    }


def _longest_exact_contexts(content: Mapping[str, Any], model: ModelConfig) -> dict[str, int]:
    """Map each key that takes effect past some length to that length, or to 0 if it has none."""
    original = "original_max_position_embeddings"
    found: dict[str, list[object]] = {}
    if dual_chunks := _block(content, "dual_chunk_attention_config"):
        found["dual_chunk_attention_config"] = [
            dual_chunks.get(k) for k in ("chunk_size", original)
        ]
    if size := content.get("attention_chunk_size"):
        found["attention_chunk_size"] = [size]
    has_window = model.model_type == "llama" and content.get("use_sliding_window") is not False
    if has_window and isinstance(size := content.get("sliding_window"), int) and size > 0:
        found["sliding_window"] = [size]
    if scaling := _block(content, "llama_4_scaling"):
        found["llama_4_scaling"] = [scaling.get(original)]
    if (rope := _rope_block(content)).get("llama_4_scaling_beta"):
        found["llama_4_scaling_beta"] = [rope.get(original), content.get(original)]
    return {
        key: min((length for length in lengths if isinstance(length, int)), default=0)
        for key, lengths in found.items()
    }


def _rope_block(content: Mapping[str, Any]) -> dict[str, Any]:
    return _block(content, "rope_scaling") or _block(content, "rope_parameters")


def _block(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    return block if isinstance(block := content.get(key), dict) else {}

"""Normalizes stored tensor names to transformers' spelling, without the `model.` prefix."""

import re
from typing import NamedTuple

from server.models.spec import MTP

# DistributedDataParallel, torch.compile, FSDP, activation checkpointing, Lightning, PEFT and TRL
# add these to the names. A multimodal model keeps its decoder under `language_model`.
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^((module|(base_|pretrained_|language_)?model|_forward_module)\.)+")
_MTP = re.compile(r"mtp(?:[._]layers\.(\d+))?\.(.+)")
_ROPE_TABLES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

_FROM_MISTRAL = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
}
VALUE_HEAD = "a value head, which only training uses"
TOWER = "the vision encoder, since only text is served"


class TensorNames(NamedTuple):
    mistral: bool = False
    draft: int | None = None  # the multi-token-prediction layer to keep
    tower: bool = False  # whether to keep the vision tower

    def canonical(self, stored: str) -> str:
        name = _unwrap(stored)
        if mtp := _MTP.fullmatch(name):
            return MTP + ("layers.0." if mtp[1] else "") + mtp[2]
        if self.mistral:
            return ".".join(_FROM_MISTRAL.get(part, part) for part in name.split("."))
        return name

    def stored(self, canonical: str) -> str:
        """Return the name that a checkpoint without wrappers would use, for error messages."""
        if self.mistral:
            to_mistral = {standard: mistral for mistral, standard in _FROM_MISTRAL.items()}
            return ".".join(to_mistral.get(part, part) for part in canonical.split("."))
        is_top_level = canonical.startswith(("lm_head.", "score.", MTP))
        return canonical if is_top_level else f"model.{canonical}"

    def why_unused(self, stored: str) -> str | None:
        if stored.endswith(_ROPE_TABLES):
            return "RoPE tables, which are computed"
        if "_head." in stored and _unwrap(stored).startswith(("v_head.", "value_head.")):
            return VALUE_HEAD
        if not self.tower and is_in_tower(stored):
            return TOWER
        mtp = _MTP.fullmatch(_unwrap(stored)) if "mtp" in stored else None
        if mtp and (self.draft is None or mtp[1] not in (None, str(self.draft))):
            return "multi-token prediction"
        return None


def is_in_tower(stored: str) -> bool:
    return "visual." in stored and _unwrap(stored).startswith("visual.")


def _unwrap(name: str) -> str:
    return _PREFIXES.sub("", _WRAPPERS.sub("", name))

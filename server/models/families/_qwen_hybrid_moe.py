"""The hybrid Qwen families that are also mixtures of experts, with a shared expert."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.families._qwen_hybrid import Qwen35, QwenHybrid
from server.models.families._qwen_moe import QwenMoe, read_experts


class _HybridMoeKeys(Struct):
    shared_expert_intermediate_size: Annotated[int, Meta(gt=0, le=2**31)] = 512


class QwenHybridMoe(QwenHybrid, QwenMoe):
    defaults = QwenHybrid.defaults | {
        "intermediate_size": 5632,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
    }

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        shared_width = parse(content, _HybridMoeKeys, path).shared_expert_intermediate_size
        experts = read_experts(content, path, shared_width)
        return replace(super().configure(config, content, path), experts=experts)


class Qwen35Moe(QwenHybridMoe):
    class_prefix = "Qwen3_5Moe"
    vision_defaults = Qwen35.vision_defaults
    defaults = QwenHybridMoe.defaults | {"num_experts": 256, "num_experts_per_tok": 8}

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        """Override the keys that transformers hard-codes for this family."""
        fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        return super().configure(config, content | fixed, path)

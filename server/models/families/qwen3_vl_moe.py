"""Qwen3-VL's mixtures of experts."""

from pathlib import Path
from typing import Any

from server.core.config import ModelConfig
from server.models.families.qwen3_moe import Qwen3Moe
from server.models.families.qwen3_vl import Qwen3Vl


class Qwen3VlMoe(Qwen3Moe):
    class_prefix = "Qwen3VLMoe"
    defaults = Qwen3Moe.defaults | {
        "max_position_embeddings": 128000,
        "intermediate_size": 5632,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    }
    default_theta = 500000.0
    vision_defaults = Qwen3Vl.vision_defaults

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        """Override the key that transformers hard-codes for this family."""
        return super().configure(config, content | {"norm_topk_prob": True}, path)

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        return []


FAMILY = Qwen3VlMoe()

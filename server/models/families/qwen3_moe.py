"""Qwen3's mixtures of experts, with Qwen3's attention."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from server.core.config import ModelConfig
from server.models.families._qwen import with_qwen3_attention
from server.models.families._qwen_moe import QwenMoe, read_experts


class Qwen3Moe(QwenMoe):
    class_prefix = "Qwen3Moe"
    defaults = QwenMoe.defaults | {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        config = with_qwen3_attention(config, content, path)
        return replace(config, experts=read_experts(content, path, shared_width=0))

    def slides(self, index: int, max_window_layers: int) -> bool:
        return True


FAMILY = Qwen3Moe()

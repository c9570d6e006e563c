"""Qwen3's mixtures of experts, with Qwen3's attention."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.families._qwen_moe import QwenMoe, read_experts


class _Keys(Struct):
    attention_bias: bool = False


class Qwen3Moe(QwenMoe):
    class_prefix = "Qwen3Moe"
    defaults: ClassVar[Mapping[str, object]] = {
        **QwenMoe.defaults,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        bias = parse(content, _Keys, path).attention_bias
        experts = read_experts(content, path, shared_width=0)
        return replace(config, qkv_bias=bias, o_bias=bias, qk_norm=True, experts=experts)

    def slides(self, index: int, max_window_layers: int) -> bool:
        return True


FAMILY = Qwen3Moe()

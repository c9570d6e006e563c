"""The mixtures of experts of Qwen1.5 and Qwen2, which have a shared expert."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.families._qwen_moe import QwenMoe, read_experts


class _Qwen2MoeKeys(Struct):
    qkv_bias: bool = True
    shared_expert_intermediate_size: Annotated[int, Meta(gt=0, le=2**31)] = 5632


class Qwen2Moe(QwenMoe):
    class_prefix = "Qwen2Moe"
    defaults = QwenMoe.defaults | {
        "intermediate_size": 5632,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    }

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        keys = parse(content, _Qwen2MoeKeys, path)
        experts = read_experts(content, path, keys.shared_expert_intermediate_size)
        return replace(config, qkv_bias=keys.qkv_bias, experts=experts)

    def slides(self, index: int, max_window_layers: int) -> bool:
        return index % 2 == 0 and index < max_window_layers


FAMILY = Qwen2Moe()

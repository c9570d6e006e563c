"""Llama, and the models that use its architecture, such as SmolLM2."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.family import Family


class _LlamaKeys(Struct):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(Family):
    class_prefix = "Llama"

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        keys = parse(content, _LlamaKeys, path)
        bias = keys.attention_bias
        return replace(config, qkv_bias=bias, o_bias=bias, mlp_bias=keys.mlp_bias)


FAMILY = Llama()

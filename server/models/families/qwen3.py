"""Qwen3: an RMS norm on each query and key head."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.families._qwen import Qwen


class _Keys(Struct):
    attention_bias: bool = False


class Qwen3(Qwen):
    class_prefix = "Qwen3"
    defaults: ClassVar[Mapping[str, object]] = {**Qwen.defaults, "head_dim": 128}

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        bias = parse(content, _Keys, path).attention_bias
        return replace(config, qkv_bias=bias, o_bias=bias, qk_norm=True)


FAMILY = Qwen3()

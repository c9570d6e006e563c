"""Qwen2 and Qwen2.5: a bias on the queries, keys and values."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from server.core.config import ModelConfig
from server.models.families._qwen import Qwen


class Qwen2(Qwen):
    class_prefix = "Qwen2"

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        return replace(config, qkv_bias=True)


FAMILY = Qwen2()

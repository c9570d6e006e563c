"""Qwen3: an RMS norm on each query and key head."""

from pathlib import Path
from typing import Any

from server.core.config import ModelConfig
from server.models.families._qwen import Qwen, with_qwen3_attention


class Qwen3(Qwen):
    class_prefix = "Qwen3"
    defaults = Qwen.defaults | {"head_dim": 128}

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        return with_qwen3_attention(config, content, path)


FAMILY = Qwen3()

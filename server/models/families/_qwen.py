"""The sliding windows and the attention that Qwen's families share."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from server.core.config import ModelConfig
from server.files import parse
from server.models.family import Family, Window, sliding_layers


class _WindowKeys(Struct):
    num_hidden_layers: int
    sliding_window: Window | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28


class _AttentionKeys(Struct):
    attention_bias: bool = False


def with_qwen3_attention(config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
    bias = parse(content, _AttentionKeys, path).attention_bias
    return replace(config, qkv_bias=bias, o_bias=bias, qk_norm=True)


class Qwen(Family):
    defaults = Family.defaults | {"max_position_embeddings": 32768, "sliding_window": 4096}

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        keys = parse(content, _WindowKeys, path)
        if not (keys.use_sliding_window and keys.sliding_window):
            return []
        default = [self.slides(i, keys.max_window_layers) for i in range(keys.num_hidden_layers)]
        return [keys.sliding_window * slides for slides in sliding_layers(content, path) or default]

    def slides(self, index: int, max_window_layers: int) -> bool:
        """Return True if layer `index` has the window, in a config with no `layer_types`."""
        return index >= max_window_layers

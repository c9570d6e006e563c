"""Mistral: Llama's layers, with no biases and an optional sliding window."""

from itertools import cycle
from pathlib import Path
from typing import Any

from msgspec import Struct

from server.files import parse
from server.models.family import Family, Window, sliding_layers


class _MistralKeys(Struct):
    num_hidden_layers: int
    sliding_window: Window | list[Window | None] | None = None  # a list repeats over the layers


class Mistral(Family):
    class_prefix = "Mistral"
    defaults = Family.defaults | {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    }

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        keys = parse(content, _MistralKeys, path)
        if not (window := keys.sliding_window):
            return []
        sizes = cycle(window if isinstance(window, list) else [window])
        layers = sliding_layers(content, path) or [True] * keys.num_hidden_layers
        return [(size or 0) * slides for slides, size in zip(layers, sizes, strict=False)]


FAMILY = Mistral()

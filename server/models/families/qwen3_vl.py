"""Qwen3-VL: Qwen3's decoder, with a vision tower and multimodal RoPE."""

from pathlib import Path
from typing import Any, ClassVar

from server.models.families.qwen3 import Qwen3


class Qwen3Vl(Qwen3):
    class_prefix = "Qwen3VL"
    defaults = Qwen3.defaults | {"max_position_embeddings": 128000}
    default_theta = 500000.0
    vision_defaults: ClassVar[dict[str, Any]] = {
        "image_token_id": 151655,
        "mrope_section": (24, 20, 20),
        "deepstack_visual_indexes": (8, 16, 24),
    }

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        return []


FAMILY = Qwen3Vl()

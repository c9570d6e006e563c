"""Qwen3.5's mixtures of experts as published. Their vision encoder is not loaded."""

from server.models.families._qwen_hybrid_moe import Qwen35Moe

FAMILY = Qwen35Moe()

"""Qwen3.5's mixtures of experts as published, with their vision tower."""

from server.models.families._qwen_hybrid_moe import Qwen35Moe

FAMILY = Qwen35Moe()

"""Dense Qwen3.5 as published, with its vision tower."""

from server.models.families._qwen_hybrid import Qwen35

FAMILY = Qwen35()

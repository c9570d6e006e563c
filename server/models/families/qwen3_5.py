"""Dense Qwen3.5 as published. Its vision encoder is not loaded."""

from server.models.families._qwen_hybrid import Qwen35

FAMILY = Qwen35()

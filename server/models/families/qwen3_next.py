"""Qwen3-Next: a hybrid mixture of experts, whose projections group their rows by key head."""

from server.models.families._qwen_hybrid_moe import QwenHybridMoe


class Qwen3Next(QwenHybridMoe):
    class_prefix = "Qwen3Next"
    defaults = QwenHybridMoe.defaults | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
    grouped = True


FAMILY = Qwen3Next()

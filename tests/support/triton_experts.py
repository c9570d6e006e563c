"""The Triton experts as one function, which the interpreter's process can import by name."""

from server.core.config import ExpertsConfig
from server.platforms.cuda.kernels.experts import TritonExperts, UnquantizedMlps


def routed_experts(x, logits, shared, gate_up, down, top_k, normalizes, lora=None):
    """Take the same arguments as `tests.support.experts.mixture`."""
    count, _, width = down.shape
    config = ExpertsConfig(count=count, top_k=top_k, width=width, normalizes=normalizes)
    mlps = UnquantizedMlps(count, gate_up.flatten(0, 1), down.flatten(0, 1))
    return TritonExperts(config, mlps)(x, logits, shared, lora)

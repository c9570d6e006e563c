"""The Triton experts as one function, which the interpreter's process can import by name."""

from server.core.config import ExpertsConfig
from server.platforms.cuda.kernels.experts import ExpertWeight, TritonExperts


def routed_experts(x, logits, shared, gate_up, down, top_k, normalizes):
    """Take the same arguments as `tests.support.experts.mixture`."""
    count, _, width = down.shape
    config = ExpertsConfig(count=count, top_k=top_k, width=width, normalizes=normalizes)
    weights = ExpertWeight(gate_up, is_gated=True), ExpertWeight(down, is_gated=False)
    return TritonExperts(config, *weights)(x, logits, shared)

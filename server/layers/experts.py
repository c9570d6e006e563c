"""A mixture of experts: gated MLPs, of which a router selects a few for each token.

Tensor parallelism shards every expert's width, so the ranks' loads are even for any routing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from server.core.buffer import Buffer
from server.core.config import ModelConfig, shard
from server.layers.mlp import GatedMlp, gated_mlp_specs
from server.layers.parameters import ParameterSpec, Part, linear_spec

if TYPE_CHECKING:
    from server.layers.weights import Weights


class MixtureOfExperts:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        experts, hidden = config.experts, config.hidden_size
        assert experts is not None
        router = [Part("mlp.gate", (experts.count, hidden))]
        if experts.shared_width:  # the shared expert's gate is one more row of the router
            router.append(Part("mlp.shared_expert_gate", (1, hidden)))
        yield from linear_spec("router", *router, bias=False)
        if experts.shared_width:
            shape, rows = (experts.shared_width, hidden), shard(experts.shared_width, rank, tp_size)
            yield from gated_mlp_specs("shared.", "mlp.shared_expert", shape, rows, bias=False)
        yield _gate_up_spec(experts.count, experts.width, hidden, rank, tp_size)
        yield _down_spec(experts.count, experts.width, hidden, rank, tp_size)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        assert config.experts is not None
        self.router = weights.linear("router")
        self.shared = None
        if config.experts.shared_width:
            self.shared = GatedMlp(config, weights.under("shared."), all_reduce=False)
        self.experts = weights.quantization.experts(weights.under("experts."), config.experts)
        self._group, self._lora, self._prefix = weights.device.group, weights.lora, weights.prefix

    def __call__(self, x: Buffer) -> Buffer:
        shared = None if self.shared is None else self.shared(x)
        lora = self._lora.for_experts(self._prefix) if self._lora else None
        return self._group.all_reduce(self.experts(x, self.router(x), shared, lora))


# A fused tensor is cut into the same pieces as separate tensors are, so that a checkpoint of either
# kind can update the other.
def _gate_up_spec(count: int, width: int, hidden: int, rank: int, tp_size: int) -> ParameterSpec:
    start, stop = shard(width, rank, tp_size)
    separate = (
        Part(f"mlp.experts.{expert}.{name}_proj.weight", (width, hidden), (0, (start, stop)))
        for expert in range(count)
        for name in ("gate", "up")
    )
    stack = Part("mlp.experts.gate_up_proj", (count, 2 * width, hidden))
    offsets = range(0, 2 * count * width, width)
    fused = (stack._replace(rows=(offset + start, offset + stop)) for offset in offsets)
    return ParameterSpec("experts.gate_up", "experts", tuple(separate), tuple(fused))


def _down_spec(count: int, width: int, hidden: int, rank: int, tp_size: int) -> ParameterSpec:
    split = (1, shard(width, rank, tp_size))
    separate = (
        Part(f"mlp.experts.{expert}.down_proj.weight", (hidden, width), split)
        for expert in range(count)
    )
    stack = Part("mlp.experts.down_proj", (count, hidden, width), split)
    fused = (stack._replace(rows=(i * hidden, (i + 1) * hidden)) for i in range(count))
    return ParameterSpec("experts.down", "experts", tuple(separate), tuple(fused))

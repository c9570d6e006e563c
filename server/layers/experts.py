"""A mixture of gated MLPs, of which a router chooses a few for each token.

Each rank has a part of every expert's width, so the ranks' loads are even whatever is chosen.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from server.core.config import ModelConfig, shard
from server.layers.mlp import GatedMlp, gated_parameters
from server.layers.parameters import ParameterSpec, Part, linear_spec

if TYPE_CHECKING:
    from torch import Tensor

    from server.layers.weights import Weights


class SparseMlp:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        experts, hidden = config.experts, config.hidden_size
        assert experts is not None
        router = [Part("mlp.gate", (experts.count, hidden))]
        if experts.shared_width:  # its gate is one more row of the router
            router.append(Part("mlp.shared_expert_gate", (1, hidden)))
        yield from linear_spec("router", *router, bias=False)
        if experts.shared_width:
            shape, ours = (experts.shared_width, hidden), shard(experts.shared_width, rank, tp_size)
            yield from gated_parameters("shared.", "mlp.shared_expert", shape, ours, bias=False)
        yield _gate_up(experts.count, experts.width, hidden, rank, tp_size)
        yield _down(experts.count, experts.width, hidden, rank, tp_size)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        assert config.experts is not None
        self.router = weights.linear("router")
        self.shared = None
        if config.experts.shared_width:
            self.shared = GatedMlp(config, weights.under("shared."), sums=False)
        self.experts = weights.quantization.experts(weights.under("experts."), config.experts)
        self._group = weights.device.group

    def __call__(self, x: Tensor) -> Tensor:
        shared = None if self.shared is None else self.shared(x)
        return self._group.all_reduce(self.experts(x, self.router(x), shared))


# A fused tensor is cut into the same pieces as separate ones, so either can update the other.
def _gate_up(count: int, width: int, hidden: int, rank: int, tp_size: int) -> ParameterSpec:
    start, stop = shard(width, rank, tp_size)
    apart = (
        Part(f"mlp.experts.{expert}.{name}_proj.weight", (width, hidden), (0, (start, stop)))
        for expert in range(count)
        for name in ("gate", "up")
    )
    whole = Part("mlp.experts.gate_up_proj", (count, 2 * width, hidden))
    tops = range(0, 2 * count * width, width)
    fused = (whole._replace(rows=(top + start, top + stop)) for top in tops)
    return ParameterSpec("experts.gate_up", "experts", tuple(apart), tuple(fused))


def _down(count: int, width: int, hidden: int, rank: int, tp_size: int) -> ParameterSpec:
    ours = (1, shard(width, rank, tp_size))
    apart = (
        Part(f"mlp.experts.{expert}.down_proj.weight", (hidden, width), ours)
        for expert in range(count)
    )
    whole = Part("mlp.experts.down_proj", (count, hidden, width), ours)
    fused = (whole._replace(rows=(top, top + hidden)) for top in range(0, count * hidden, hidden))
    return ParameterSpec("experts.down", "experts", tuple(apart), tuple(fused))

"""The gated MLP. Ranks divide its width."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from server.core.config import ModelConfig, shard
from server.layers.parameters import ParameterSpec, Part, Span, linear_spec

if TYPE_CHECKING:
    from torch import Tensor

    from server.layers.weights import Weights


class Mlp(Protocol):
    """The block that follows a layer's attention."""

    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]: ...

    def __init__(self, config: ModelConfig, weights: Weights) -> None: ...

    def __call__(self, x: Tensor) -> Tensor: ...


class GatedMlp:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        width = config.intermediate_size
        shape, ours = (width, config.hidden_size), shard(width, rank, tp_size)
        return gated_parameters("", "mlp", shape, ours, bias=config.mlp_bias)

    def __init__(self, config: ModelConfig, weights: Weights, *, sums: bool = True) -> None:
        """Without `sums`, the result is only this rank's term."""
        self.gate_up = weights.linear("gate_up")
        self.down = weights.linear("down", row_parallel=sums)
        self._kernels = weights.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._kernels.silu_mul(self.gate_up(x)))


def gated_parameters(
    prefix: str, stored: str, shape: tuple[int, int], ours: Span, *, bias: bool
) -> Iterator[ParameterSpec]:
    """`shape` is the gate's, and `ours` the rank's range of its rows."""
    gate, up = (Part(f"{stored}.{name}_proj", shape, (0, ours)) for name in ("gate", "up"))
    yield from linear_spec(f"{prefix}gate_up", gate, up, bias=bias)
    down = Part(f"{stored}.down_proj", shape[::-1], (1, ours))
    yield from linear_spec(f"{prefix}down", down, bias=bias)

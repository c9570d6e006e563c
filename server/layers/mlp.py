"""The gated MLP (SwiGLU). Tensor parallelism shards its width."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from server.core.buffer import Buffer
from server.core.config import ModelConfig, shard
from server.layers.parameters import ParameterSpec, Part, Span, linear_spec

if TYPE_CHECKING:
    from server.layers.weights import Weights


class Mlp(Protocol):
    """The block that follows a layer's attention."""

    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]: ...

    def __init__(self, config: ModelConfig, weights: Weights) -> None: ...

    def __call__(self, x: Buffer) -> Buffer: ...


class GatedMlp:
    @staticmethod
    def parameters(config: ModelConfig, rank: int, tp_size: int) -> Iterator[ParameterSpec]:
        width = config.intermediate_size
        shape, rows = (width, config.hidden_size), shard(width, rank, tp_size)
        return gated_mlp_specs("", "mlp", shape, rows, bias=config.mlp_bias)

    def __init__(self, config: ModelConfig, weights: Weights, *, all_reduce: bool = True) -> None:
        """With `all_reduce=False`, the output is only this rank's partial sum."""
        self.gate_up = weights.linear("gate_up")
        self.down = weights.linear("down", row_parallel=all_reduce)
        self._kernels = weights.kernels

    def __call__(self, x: Buffer) -> Buffer:
        return self.down(self._kernels.silu_mul(self.gate_up(x)))


def gated_mlp_specs(
    prefix: str, stored: str, shape: tuple[int, int], rows: Span, *, bias: bool
) -> Iterator[ParameterSpec]:
    """Yield a gated MLP's parameters, given the gate's shape and this rank's rows of the gate."""
    gate, up = (Part(f"{stored}.{name}_proj", shape, (0, rows)) for name in ("gate", "up"))
    yield from linear_spec(f"{prefix}gate_up", gate, up, bias=bias)
    down = Part(f"{stored}.down_proj", shape[::-1], (1, rows))
    yield from linear_spec(f"{prefix}down", down, bias=bias)

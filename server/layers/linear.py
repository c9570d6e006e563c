"""A linear layer, over a weight in whichever form its quantization method keeps it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.device import ProcessGroup
    from server.core.kernels import Kernels


class LinearWeight(Protocol):
    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class UnquantizedWeight:
    """A stack of blocks of rows, since a mapped file holds Q, K and V apart."""

    def __init__(self, blocks: Sequence[Tensor], kernels: Kernels) -> None:
        self.blocks = list(blocks)
        self._kernels = kernels

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._kernels.matmul(x, self.blocks, bias)


class Linear:
    def __init__(
        self,
        weight: LinearWeight,
        bias: Tensor | None = None,
        sum_over: ProcessGroup | None = None,
        adapt: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        """`adapt` takes the input and this rank's output, and adds the adapters' term to that."""
        self.weight, self.bias = weight, bias
        self._sum_over, self._adapt = sum_over, adapt

    def __call__(self, x: Tensor) -> Tensor:
        y = self.weight.matmul(x, self.bias)
        if self._adapt is not None:
            self._adapt(x, y)
        return y if self._sum_over is None else self._sum_over.all_reduce(y)

"""The linear layer. The quantization method decides how its weight is stored and multiplied."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from server.core.device import ProcessGroup
    from server.core.kernels import Blocks, Kernels

from server.core.buffer import B, Buffer


class LinearWeight(Protocol[B]):
    def matmul(self, x: B, bias: B | None) -> B: ...


class UnquantizedWeight:
    def __init__(self, blocks: Blocks, kernels: Kernels) -> None:
        self.blocks = list(blocks)
        self._kernels = kernels

    def matmul(self, x: Buffer, bias: Buffer | None) -> Buffer:
        return self._kernels.matmul(x, self.blocks, bias)


class Linear:
    def __init__(
        self,
        weight: LinearWeight,
        bias: Buffer | None = None,
        reduce_group: ProcessGroup | None = None,
        add_lora: Callable[[Buffer, Buffer], None] | None = None,
    ) -> None:
        """`add_lora(x, y)` applies the adapters to this rank's output, before the all-reduce."""
        self.weight, self.bias = weight, bias
        self._reduce_group, self._add_lora = reduce_group, add_lora

    def __call__(self, x: Buffer) -> Buffer:
        y = self.weight.matmul(x, self.bias)
        if self._add_lora is not None:
            self._add_lora(x, y)
        return y if self._reduce_group is None else self._reduce_group.all_reduce(y)

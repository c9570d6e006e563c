"""4-bit weights and FP8 experts, with a Triton kernel that dequantizes inside the matmul."""

from collections.abc import Sequence

from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.linear import LinearWeight
from server.layers.quantization.packed import PackedMatrix, PackedStack
from server.platforms.cuda.kernels.experts import Routing, TritonExperts
from server.platforms.cuda.kernels.packed import packed_expert_matmul, packed_matmul


class TritonPackedKernels:
    keeps_dense_fp8 = False  # cuBLAS multiplies those, in 8 or 16 bits

    def weight(self, parts: Sequence[PackedMatrix[Tensor]]) -> LinearWeight[Tensor]:
        return _TritonPackedWeight(parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack[Tensor], down: PackedStack[Tensor]
    ) -> RoutedExperts[Tensor]:
        stacks = _PackedExpertWeight(gate_up, parts=2), _PackedExpertWeight(down, parts=1)
        return TritonExperts(config, *stacks)


class _TritonPackedWeight:
    def __init__(self, parts: Sequence[PackedMatrix[Tensor]]) -> None:
        self.parts = list(parts)
        self._heights = [part.packing.height for part in parts]

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_empty((len(x), sum(self._heights)))
        for part, columns in zip(self.parts, y.split(self._heights, 1), strict=True):
            packed_matmul(x, part, columns)
        return y if bias is None else y.add_(bias)


class _PackedExpertWeight:
    def __init__(self, stack: PackedStack[Tensor], parts: int) -> None:
        (self.stack,), self._parts = stack.matrices(1), parts

    def matmul(self, x: Tensor, routing: Routing) -> Tensor:
        return packed_expert_matmul(x, *routing, self.stack, self._parts)

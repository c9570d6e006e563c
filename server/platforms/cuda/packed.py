"""4-bit weights, and FP8 experts, through the Triton kernel that dequantizes as it multiplies."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.linear import LinearWeight
from server.layers.quantization.packed import PackedMatrix, PackedStack
from server.platforms.cuda.kernels.experts import route_through
from server.platforms.cuda.kernels.packed import packed_expert_matmul, packed_matmul


class TritonPackedKernels:
    keeps_dense_fp8 = False  # cuBLAS takes those, in 8 bits or in 16

    def weight(self, parts: Sequence[PackedMatrix]) -> LinearWeight:
        return _Weight(parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> RoutedExperts:
        return _Experts(config, gate_up, down)


class _Weight:
    def __init__(self, parts: Sequence[PackedMatrix]) -> None:
        self.parts = list(parts)
        self._heights = [part.packing.height for part in parts]

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_empty((len(x), sum(self._heights)))
        for part, columns in zip(self.parts, y.split(self._heights, 1), strict=True):
            packed_matmul(x, part, columns)
        return y if bias is None else y.add_(bias)


class _Experts:
    def __init__(self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack) -> None:
        self._config = config
        (self.gate_up,), (self.down,) = gate_up.matrices(1), down.matrices(1)

    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        gate_up = partial(packed_expert_matmul, stack=self.gate_up, parts=2)
        down = partial(packed_expert_matmul, stack=self.down, parts=1)
        c = self._config
        return route_through(x, logits, shared, gate_up, down, c.count, c.top_k, c.normalizes)

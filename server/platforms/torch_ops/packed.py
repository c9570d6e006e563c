"""Packed weights in plain torch: the portable path, and the oracle for the others."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.linear import LinearWeight
from server.layers.quantization.packed import INPUT_MAJOR, PackedMatrix, PackedStack
from server.platforms.torch_ops.experts import TorchExperts
from server.platforms.torch_ops.kernels import TorchKernels


def dequantize(matrix: PackedMatrix) -> Tensor:
    """[outputs, inputs], in float32."""
    p, values, scales, zeros, indices = matrix
    if p.layout in INPUT_MAJOR:
        values, scales, zeros = values.t(), scales.t(), None if zeros is None else zeros.t()
    if indices is None:
        indices = (torch.arange(p.width, device=values.device) + p.skip) // p.group_size
    groups = indices.clamp(0, scales.shape[1] - 1)  # an index may be a placeholder
    if p.layout == "fp8":
        weights = values.float()
    else:
        is_awq = p.layout == "awq"
        nibbles = _nibbles(values, is_awq) if is_awq else _nibbles(values.t(), False).t()
        weights = nibbles[: p.height, : p.width].float()
        if zeros is None:
            weights -= 8
        else:
            points = _nibbles(zeros, is_awq)[: p.height] + p.zero_bias & 15
            weights -= points.index_select(1, groups)
    scales = scales.repeat_interleave(p.block_height, 0)[: p.height]
    return weights.mul_(scales.index_select(1, groups))


def _nibbles(words: Tensor, is_awq: bool) -> Tensor:
    """Each row of words as eight rows of values. AWQ has the even ones in a word's low half."""
    places = torch.arange(8, dtype=torch.int32, device=words.device)
    shifts = 4 * (places // 2 + places % 2 * 4 if is_awq else places)
    return (words[:, None] >> shifts[:, None] & 15).flatten(0, 1)


class TorchPackedKernels:
    """Each matrix is dequantized for each use, which is slow and takes little memory."""

    keeps_dense_fp8 = False

    def weight(self, parts: Sequence[PackedMatrix]) -> LinearWeight:
        return _Weight(parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> RoutedExperts:
        return _Experts(config, gate_up, down)


class _Weight:
    def __init__(self, parts: Sequence[PackedMatrix]) -> None:
        self.parts = list(parts)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.cat([linear(x, dequantize(part).to(x.dtype)) for part in self.parts], 1)
        return y if bias is None else y.add_(bias)


class _Experts(TorchExperts):
    def __init__(self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack) -> None:
        self._kernels, self._config = TorchKernels(), config
        halves = gate_up.matrices(2 * config.count)
        self.gate_ups = [_Weight(halves[i : i + 2]) for i in range(0, len(halves), 2)]
        self.downs = [_Weight([matrix]) for matrix in down.matrices(config.count)]

    def _expert(self, index: int, x: Tensor) -> Tensor:
        inner = self._kernels.silu_mul(self.gate_ups[index].matmul(x, None))
        return self.downs[index].matmul(inner, None)

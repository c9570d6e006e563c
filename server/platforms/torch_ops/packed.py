"""Packed weights in plain torch: the portable path, and the reference for the other platforms."""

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


def dequantize(matrix: PackedMatrix[Tensor]) -> Tensor:
    """Return the matrix as float32 [outputs, inputs]."""
    packing, values, scales, zeros, indices, global_scale = matrix
    if packing.layout in INPUT_MAJOR:
        values, scales, zeros = values.t(), scales.t(), None if zeros is None else zeros.t()
    if indices is None:
        indices = torch.arange(packing.width, device=values.device)
        indices = (indices + packing.skip) // packing.group_size
    groups = indices.clamp(0, scales.shape[1] - 1)  # the indices may not be loaded yet
    if packing.layout in ("fp8", "int8"):
        weights = values.float()
    elif global_scale is not None:
        weights = _e2m1(torch.stack((values & 15, values >> 4), 2).flatten(1))
        scales = scales.float() * global_scale
    else:
        is_awq = packing.layout == "awq"
        nibbles = _nibbles(values, is_awq) if is_awq else _nibbles(values.t(), False).t()
        weights = nibbles[: packing.height, : packing.width].float()
        if zeros is None:
            weights -= 8
        else:
            zero_points = _nibbles(zeros, is_awq)[: packing.height] + packing.zero_bias & 15
            weights -= zero_points.index_select(1, groups)
    scales = scales.repeat_interleave(packing.block_height, 0)[: packing.height]
    return weights.mul_(scales.index_select(1, groups))


def _e2m1(codes: Tensor) -> Tensor:
    """Convert 4-bit floats: shifted into a float16, each is its value divided by 2 ** 14."""
    codes = codes.to(torch.int16)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2**14


def _nibbles(words: Tensor, is_awq: bool) -> Tensor:
    """Unpack each row of words to eight rows of values. AWQ keeps the even ones in the low half."""
    positions = torch.arange(8, dtype=torch.int32, device=words.device)
    shifts = 4 * (positions // 2 + positions % 2 * 4 if is_awq else positions)
    return (words[:, None] >> shifts[:, None] & 15).flatten(0, 1)


class TorchPackedKernels:
    """Dequantizes each matrix at every use, which is slow but needs little memory."""

    keeps_dense_fp8 = False

    def weight(self, parts: Sequence[PackedMatrix[Tensor]]) -> LinearWeight[Tensor]:
        return _TorchPackedWeight(parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack[Tensor], down: PackedStack[Tensor]
    ) -> RoutedExperts[Tensor]:
        return _TorchPackedExperts(config, gate_up, down)


class _TorchPackedWeight:
    def __init__(self, parts: Sequence[PackedMatrix[Tensor]]) -> None:
        self.parts = list(parts)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.cat([linear(x, dequantize(part).to(x.dtype)) for part in self.parts], 1)
        return y if bias is None else y.add_(bias)


class _TorchPackedExperts(TorchExperts):
    def __init__(
        self, config: ExpertsConfig, gate_up: PackedStack[Tensor], down: PackedStack[Tensor]
    ) -> None:
        self._kernels, self._config = TorchKernels(), config
        halves = gate_up.matrices(2 * config.count)
        self.gate_ups = [_TorchPackedWeight(halves[i : i + 2]) for i in range(0, len(halves), 2)]
        self.downs = [_TorchPackedWeight([matrix]) for matrix in down.matrices(config.count)]

    def _gate_up(self, index: int, x: Tensor) -> Tensor:
        return self.gate_ups[index].matmul(x, None)

    def _down(self, index: int, x: Tensor) -> Tensor:
        return self.downs[index].matmul(x, None)

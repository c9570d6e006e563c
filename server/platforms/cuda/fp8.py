"""FP8 matmuls with cuBLAS. Weights stay in 8 bits, and activations are quantized dynamically."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from server.layers.linear import LinearWeight
from server.layers.parameters import Packing, Parameter
from server.layers.quantization.fp8 import BLOCK, Scaling
from server.layers.quantization.packed import PackedKernels, PackedMatrix
from server.platforms.cuda.internals import scaled_mm
from server.platforms.cuda.kernels import FP8_CAPABILITY, ROW_RANGES

FP8 = torch.float8_e4m3fn
Quantize = Callable[[Tensor, int, int], tuple[Tensor, Tensor]]

_BLOCK_CAPABILITY = (9, 0)  # the only one on which cuBLAS takes 128 by 128 blocks
_BLOCK_CUDA_VERSION = (12, 9)  # the first that does
_PACKED_TOKENS = ROW_RANGES[0]  # up to here, Triton's packed kernel is faster than cuBLAS

log = logging.getLogger(__name__)


def quantize_in_torch(x: Tensor, groups: int, rows: int) -> tuple[Tensor, Tensor]:
    """Do the same as the `quantize_fp8` kernel, for the torch_native backend."""
    parts = torch.nn.functional.pad(x, (0, 0, 0, rows - len(x))).view(rows, groups, -1).float()
    scales = parts.abs().amax(-1, keepdim=True).clamp_(min=1e-12) / torch.finfo(FP8).max
    return (parts / scales).to(FP8).view(rows, -1), scales[:, :, 0].t().contiguous().t()


class Fp8Kernels:
    def __init__(
        self, capability: tuple[int, int], packed: PackedKernels[Tensor], quantize: Quantize | None
    ) -> None:
        """`quantize` is Triton's kernel, or None for the torch_native backend."""
        self._capability, self._packed = capability, packed
        self._quantize = quantize or quantize_in_torch
        self.packed_tokens = _PACKED_TOKENS if quantize else 0
        self._has_warned = False

    def can_multiply(self, scaling: Scaling, parameter: Parameter) -> bool:
        """Decide without running anything, so that `--cuda-arch` makes the same choice."""
        height, width = parameter.shape
        if scaling == "row":
            return self._capability >= FP8_CAPABILITY and height % 16 == width % 16 == 0
        if (cuda := torch.version.cuda) and tuple(map(int, cuda.split("."))) < _BLOCK_CUDA_VERSION:
            return False
        # cuBLAS reads block scales four at a time.
        return self._capability == _BLOCK_CAPABILITY and width % (4 * BLOCK) == 0

    def weight(self, values: Tensor, scales: Tensor) -> LinearWeight[Tensor]:
        """`scales` are float32: one per row, or one per 128 by 128 block."""
        (height, width), (blocks, groups) = values.shape, scales.shape
        packing = Packing("fp8", height, width, height // blocks, width // groups)
        packed = self._packed.weight([PackedMatrix(packing, values, scales)])
        return _Fp8Weight(self, values, scales, packed)

    def scaled_matmul(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor | None:
        """Multiply by `values`, which is [inputs, outputs]. Return None if torch refuses."""
        tokens = x.shape[0]
        padding = -tokens % 4  # cuBLAS takes block scales only for a multiple of four rows
        quantized, x_scales = self._quantize(x, scales.shape[0], tokens + padding)
        try:
            y = scaled_mm(quantized, values, x_scales, scales, x.dtype)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "torch refused an FP8 matmul of %d rows by a %d x %d matrix, so such steps "
                    "multiply in 16 bits, which is slower: %s",
                    *(tokens, *values.shape, error),
                )
            return None
        return y[:tokens] if padding else y


class _Fp8Weight:
    """Uses cuBLAS, or the packed kernel on the same memory if that is faster or torch refuses."""

    def __init__(
        self, kernels: Fp8Kernels, values: Tensor, scales: Tensor, packed: LinearWeight[Tensor]
    ) -> None:
        self._kernels, self.packed = kernels, packed
        self.values, self.scales = values.t(), scales.t()

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] > self._kernels.packed_tokens:
            y = self._kernels.scaled_matmul(x, self.values, self.scales)
            if y is not None:
                return y if bias is None else y.add_(bias)
        return self.packed.matmul(x, bias)

"""FP8 matmuls with cuBLAS. Weights stay in 8 bits, and activations are quantized dynamically."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from server.layers.parameters import Parameter
from server.layers.quantization.fp8 import BLOCK, Scaling
from server.platforms.cuda.internals import scaled_mm

FP8 = torch.float8_e4m3fn
MIN_CAPABILITY = (8, 9)
Quantize = Callable[[Tensor, int, int], tuple[Tensor, Tensor]]

_PROBED_ROWS = (3, 32, 127, 512)  # cuBLAS has failed for wide matrices only with few rows

log = logging.getLogger(__name__)


def quantize_in_torch(x: Tensor, groups: int, rows: int) -> tuple[Tensor, Tensor]:
    """Do the same as the `quantize_fp8` kernel, for the torch_native backend."""
    parts = torch.nn.functional.pad(x, (0, 0, 0, rows - len(x))).view(rows, groups, -1).float()
    scales = parts.abs().amax(-1, keepdim=True).clamp_(min=1e-12) / torch.finfo(FP8).max
    return (parts / scales).to(FP8).view(rows, -1), scales[:, :, 0].t().contiguous().t()


class Fp8Kernels:
    def __init__(self, device: torch.device, quantize: Quantize) -> None:
        self._device, self._quantize = device, quantize
        self._supported: dict[tuple[Scaling, tuple[int, ...], str], bool] = {}
        self._has_warned = False

    def can_multiply(self, scaling: Scaling, parameter: Parameter) -> bool:
        """Probe each shape once, since support depends on it, on torch, on CUDA and on the GPU."""
        height, width = parameter.shape
        # cuBLAS reads block scales four at a time.
        if height % 16 or width % (4 * BLOCK if scaling == "block" else 16):
            return False
        if (key := (scaling, parameter.shape, parameter.dtype)) not in self._supported:
            dtype = getattr(torch, parameter.dtype)
            self._supported[key] = self._probe(scaling, height, width, dtype)
        return self._supported[key]

    def matmul(
        self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if (y := self._scaled_matmul(x, weight, scale)) is None:
            y = self._dequantized_matmul(x, weight, scale)
        return y if bias is None else y.add_(bias)

    def _dequantized_matmul(self, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        # The probe cannot try every row count, and a slow step is better than a crash.
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "torch has no FP8 matmul for %d rows by a %d x %d matrix, so such steps are slow. "
                "Use --dequantize to avoid this.",
                *(len(x), *weight.shape),
            )
        return x @ _dequantize(weight, scale, x.dtype).t()

    def _scaled_matmul(self, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor | None:
        """Return None if torch does not support these operands."""
        # cuBLAS takes block scales only for a multiple of four rows.
        quantized, x_scale = self._quantize(x, scale.shape[1], len(x) + -len(x) % 4)
        try:
            return scaled_mm(quantized, weight.t(), x_scale, scale.t(), x.dtype)[: len(x)]
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None

    def _probe(self, scaling: Scaling, height: int, width: int, dtype: torch.dtype) -> bool:
        def ramp(*shape: int) -> Tensor:
            count = shape[0] * shape[1]
            return torch.arange(count, device=self._device, dtype=torch.float32).view(shape)

        # The weight repeats 16 rows and only a sample is compared, so a large matrix is cheap too.
        pattern = ramp(16, width).sin().to(FP8)
        weight = pattern.view(torch.uint8).repeat(height // 16, 1).view(FP8)
        shape = (height, 1) if scaling == "row" else (height // BLOCK, width // BLOCK)
        scale = (ramp(*shape).square().sin() + 1.25) / 16
        sample = torch.linspace(0, height - 1, 32, device=self._device).long()
        sample_scales = scale[sample // (height // len(scale))]
        sample_rows = _dequantize(pattern.float()[sample % 16], sample_scales, torch.float32)
        for rows in _PROBED_ROWS:
            x = ramp(rows, width).sin() * (1 + ramp(rows, width) // BLOCK % 5)
            expected, actual = x @ sample_rows.t(), self._scaled_matmul(x.to(dtype), weight, scale)
            if actual is None or not (actual[:, sample] - expected).norm() < 0.1 * expected.norm():
                return False
        return True


def _dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = weight.to(dtype).view(len(scale), len(weight) // len(scale), scale.shape[1], -1)
    return blocks.mul_(scale[:, None, :, None]).view(weight.shape)

"""The device of a CPU install that has no compiled kernels. Activations are float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from server.core.buffer import Shape
from server.core.device import KVBudget, KVBudgetRequest
from server.core.kernels import Blocks, Kernels, Recorder
from server.platforms.cpu import memory
from server.platforms.device import DeviceOptions, import_optional
from server.platforms.torch_ops.device import TorchBackedDevice
from server.platforms.torch_ops.kernels import TorchKernels

_FEW_ROWS = 3  # up to this many, torch's 16-bit GEMV is faster than converting the weights
_TILE_ELEMENTS = 1 << 20


class FallbackKernels(TorchKernels):
    activation_dtype = torch.float32

    def embedding(self, input_ids: Tensor, table: Tensor, vocab_start: int) -> Tensor:
        return super().embedding(input_ids, table, vocab_start).float()

    def matmul(self, x: Tensor, blocks: Blocks[Tensor], bias: Tensor | None) -> Tensor:
        if len(x) <= _FEW_ROWS or blocks[0].dtype == x.dtype:
            parts = [linear(x.to(block.dtype), block).float() for block in blocks]
        else:
            # Without 16-bit arithmetic, torch's 16-bit matmul is eight times slower than float32.
            # So convert the weights, one cache-sized tile at a time.
            height = max(1, _TILE_ELEMENTS // x.shape[1])
            parts = [linear(x, tile.float()) for block in blocks for tile in block.split(height)]
        y = torch.cat(parts, 1)
        return y if bias is None else y.add_(bias)


class FallbackDevice(TorchBackedDevice):
    canary_tokens = 1
    shares_cores = True
    is_asynchronous = False
    typical_flops = 1e11

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options, torch.device("cpu"))
        self._dequantizes = options.dequantize
        self.warnings.append(
            "The CPU kernels are not built, so the model runs on torch's operators, which are "
            "several times slower. Install a C compiler, and then reinstall launch-server."
        )

    def kernels(self, dtype: str) -> Kernels[Tensor]:
        return FallbackKernels()

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes or method != "packed":
            return None
        return import_optional("torch_packed")()

    def recorder(self) -> Recorder[Tensor] | None:
        return None

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return memory.zeros(self.ops, shape, dtype)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        return memory.kv_budget(request)

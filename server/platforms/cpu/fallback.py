"""`Kernels` for a CPU install that has no compiled kernels. Activations are float32."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from server.core.kernels import Blocks
from server.platforms.torch_ops.kernels import TorchKernels

_FEW_ROWS = 3  # up to this many, torch's 16-bit GEMV is faster than converting the weights
_TILE_ELEMENTS = 1 << 20


class FallbackKernels(TorchKernels):
    def embedding(self, input_ids: Tensor, table: Tensor, vocab_start: int) -> Tensor:
        return super().embedding(input_ids, table, vocab_start).float()

    def matmul(self, x: Tensor, blocks: Blocks, bias: Tensor | None) -> Tensor:
        if len(x) <= _FEW_ROWS or blocks[0].dtype == x.dtype:
            parts = [linear(x.to(block.dtype), block).float() for block in blocks]
        else:
            # Without 16-bit arithmetic, torch's 16-bit matmul is eight times slower than float32.
            # So convert the weights, one cache-sized tile at a time.
            height = max(1, _TILE_ELEMENTS // x.shape[1])
            parts = [linear(x, tile.float()) for block in blocks for tile in block.split(height)]
        y = torch.cat(parts, 1)
        return y if bias is None else y.add_(bias)

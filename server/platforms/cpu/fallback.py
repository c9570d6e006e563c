"""Torch's operators, for an install that had no C compiler. Activations are float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from server.platforms.torch_ops.kernels import TorchKernels

_FEW_ROWS = 3  # up to here torch's 16-bit matrix-vector kernel beats widening the weights
_TILE_ELEMENTS = 1 << 20


class FallbackKernels(TorchKernels):
    def embedding(self, tokens: Tensor, table: Tensor, first_token: int) -> Tensor:
        return super().embedding(tokens, table, first_token).float()

    def matmul(self, x: Tensor, blocks: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if len(x) <= _FEW_ROWS or blocks[0].dtype == x.dtype:
            parts = [linear(x.to(block.dtype), block).float() for block in blocks]
        else:
            # On a CPU with no 16-bit arithmetic, torch's 16-bit matmul is eight times slower than
            # float32's. So the weights are widened, a tile at a time while it stays in cache.
            height = max(1, _TILE_ELEMENTS // x.shape[1])
            parts = [linear(x, tile.float()) for block in blocks for tile in block.split(height)]
        y = torch.cat(parts, 1)
        return y if bias is None else y.add_(bias)

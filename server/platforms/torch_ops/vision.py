"""`ImageKernels` in plain torch: the reference, and what CUDA and the CPU's fallback run."""

from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from server.core.config import VisionConfig
from server.core.protocol import Pixels
from server.core.vision_kernels import MAX_PATCHES, LayerNorm


class TorchImageKernels:
    max_patches = MAX_PATCHES

    def __init__(
        self, config: VisionConfig, pixels: Pixels, position_table: Tensor, dtype: torch.dtype
    ) -> None:
        """`dtype` is that of the activations."""
        self._config, self._pixels, self._table, self._dtype = config, pixels, position_table, dtype
        device, merge, side = position_table.device, config.merge_size, config.patch_size
        self._grid = rows, columns = pixels.height // side, pixels.width // side
        rgb = torch.frombuffer(bytearray(pixels.rgb), dtype=torch.uint8).to(device)
        self._rgb = rgb.view(rows, side, columns, side, 3)
        raster = torch.arange(rows * columns, device=device)
        order = raster.view(rows // merge, merge, -1, merge).transpose(1, 2).flatten()
        self._rows, self._columns = order // columns, order % columns
        head_dim = config.hidden_size // config.num_heads
        exponents = torch.arange(head_dim // 4, device=device) / (head_dim // 4)
        frequencies = config.rope_theta**-exponents
        shape = 3, config.num_heads, rows * columns, head_dim
        self._qkv = position_table.new_empty(shape, dtype=dtype)
        axes = [axis[:, None] * frequencies for axis in (self._rows, self._columns)]
        angles = torch.cat(axes, 1)
        self._cos = torch.cat((angles.cos(), angles.cos()), 1)
        self._sin = torch.cat((-angles.sin(), angles.sin()), 1)

    def empty(self, rows: int, width: int) -> Tensor:
        return self._qkv.new_empty((rows, width))

    def patches(self, patches: slice) -> Tensor:
        x = self._rgb[self._rows[patches], :, self._columns[patches]].permute(0, 3, 1, 2).float()
        for channel in range(3):
            x[:, channel].mul_(self._pixels.scale[channel]).add_(self._pixels.offset[channel])
        frames = x.to(self._dtype)[:, :, None].expand(
            -1, -1, self._config.temporal_patch_size, -1, -1
        )
        return frames.flatten(1)

    def add_positions(self, residual: Tensor, patches: slice) -> None:
        side = isqrt(len(self._table))
        total = torch.zeros_like(residual, dtype=torch.float32)
        for row, row_weight in _neighbours(self._rows[patches], self._grid[0], side):
            for column, column_weight in _neighbours(self._columns[patches], self._grid[1], side):
                embeddings = self._table.index_select(0, row * side + column)
                total.addcmul_(embeddings, (row_weight * column_weight)[:, None])
        residual.add_(total)

    def layer_norm(self, x: Tensor, norm: LayerNorm[Tensor]) -> Tensor:
        return layer_norm(x, x.shape[1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)

    def gelu(self, x: Tensor, *, tanh: bool) -> Tensor:
        return gelu(x, approximate="tanh" if tanh else "none")

    def store_qkv(self, qkv: Tensor, patches: slice) -> None:
        qkv = qkv.view(len(qkv), 3, self._config.num_heads, -1).permute(1, 2, 0, 3)
        qk, swapped = qkv[:2], qkv[:2].roll(qkv.shape[3] // 2, 3)
        self._qkv[:2, :, patches] = (qk * self._cos[patches]).addcmul_(swapped, self._sin[patches])
        self._qkv[2, :, patches] = qkv[2]

    def attend(self, patches: slice) -> Tensor:
        q, k, v = self._qkv.split(1)
        return scaled_dot_product_attention(q[:, :, patches], k, v)[0].transpose(0, 1).flatten(1)


def _neighbours(indices: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """Map an axis of `size` patches onto one of `side` embeddings: give two indices and weights."""
    position = indices * (side - 1) / max(size - 1, 1)
    low = position.long()
    return [(low, 1 - (position - low)), ((low + 1).clamp_(max=side - 1), position - low)]

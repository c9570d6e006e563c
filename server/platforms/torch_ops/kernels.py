"""`Kernels` in plain torch: the portable path, and the reference for the other platforms."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from server.core.config import ExpertsConfig, VisionConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import (
    Blocks,
    HybridKernels,
    Kernels,
    LoraKernels,
    Norm,
    PagedAttention,
    Rope,
    RoutedExperts,
)
from server.core.protocol import Pixels
from server.platforms.device import import_optional
from server.platforms.torch_ops.attention import SdpaAttention, rms_norm
from server.platforms.torch_ops.experts import TorchExperts
from server.platforms.torch_ops.hybrid import TorchHybrid

if TYPE_CHECKING:
    from server.core.vision_kernels import ImageKernels


class TorchKernels(Kernels[Tensor]):
    activation_dtype: torch.dtype | None = None  # None for that of the weights

    def embedding(self, input_ids: Tensor, table: Tensor, vocab_start: int) -> Tensor:
        rows = input_ids - vocab_start
        clamped = rows.clamp(0, len(table) - 1)
        return table.index_select(0, clamped).masked_fill_((clamped != rows)[:, None], 0)

    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        table.index_copy_(0, indices.long(), x.to(table.dtype))

    def add(self, target: Tensor, x: Tensor) -> None:
        target.add_(x)

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm[Tensor]) -> Tensor:
        return rms_norm(residual if x is None else residual.add_(x), norm)

    def matmul(self, x: Tensor, blocks: Blocks[Tensor], bias: Tensor | None) -> Tensor:
        (weight,) = blocks  # only mapped files give several blocks
        return linear(x, weight, bias)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return silu(gate).mul_(up)

    def to_float32(self, x: Tensor) -> Tensor:
        return x.float()

    def attention(
        self, batch: ForwardBatch[Tensor], rope: Rope[Tensor], heads: int
    ) -> PagedAttention[Tensor]:
        return SdpaAttention(batch, rope, heads)

    def experts(
        self, config: ExpertsConfig, gate_up: Blocks[Tensor], down: Blocks[Tensor]
    ) -> RoutedExperts[Tensor]:
        return TorchExperts(self, config, gate_up, down)

    def hybrid(self) -> HybridKernels[Tensor]:
        return TorchHybrid()

    def vision(
        self, config: VisionConfig, pixels: Pixels, position_table: Tensor
    ) -> "ImageKernels[Tensor]":
        image: ImageKernels[Tensor] = import_optional("torch_vision")(
            config, pixels, position_table, self.activation_dtype or position_table.dtype
        )
        return image

    def lora(self, adapter_slots: Tensor) -> LoraKernels[Tensor]:
        lora: LoraKernels[Tensor] = import_optional("torch_lora")(adapter_slots)
        return lora

    def is_finite(self, matrix: Tensor) -> bool:
        return bool(torch.stack(torch.aminmax(matrix)).isfinite().all())

"""The model's operations in plain torch: the portable path, and the oracle for the others."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from server.core.config import ExpertsConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import (
    HybridKernels,
    Kernels,
    LoraWeights,
    Norm,
    PagedAttention,
    RoutedExperts,
)
from server.layers.rope import Rope
from server.platforms.torch_ops.attention import SdpaAttention, rms_norm


class TorchKernels(Kernels):
    def embedding(self, tokens: Tensor, table: Tensor, first_token: int) -> Tensor:
        rows = tokens - first_token
        ours = rows.clamp(0, len(table) - 1)
        return table.index_select(0, ours).masked_fill_((ours != rows)[:, None], 0)

    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        table.index_copy_(0, indices.long(), x.to(table.dtype))

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return rms_norm(residual if x is None else residual.add_(x), norm)

    def matmul(self, x: Tensor, blocks: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        (weight,) = blocks  # only mapped files have more
        return linear(x, weight, bias)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return silu(gate).mul_(up)

    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention:
        return SdpaAttention(batch, rope, heads)

    def experts(
        self, config: ExpertsConfig, gate_up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> RoutedExperts:
        from server.platforms.torch_ops.experts import TorchExperts

        return TorchExperts(self, config, gate_up, down)

    def hybrid(self) -> HybridKernels:
        from server.platforms.torch_ops.hybrid import TorchHybrid

        return TorchHybrid()

    def lora(self, slots: Tensor) -> Callable[[Tensor, Tensor, LoraWeights], None]:
        from server.platforms.torch_ops.lora import TorchLora

        return TorchLora(slots)

    def is_finite(self, matrix: Tensor) -> bool:
        return bool(torch.stack(torch.aminmax(matrix)).isfinite().all())

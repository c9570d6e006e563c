"""Routed experts in plain torch. It reads the choices back, so it cannot be recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import Kernels, matrices


class TorchExperts:
    def __init__(
        self,
        kernels: Kernels,
        config: ExpertsConfig,
        gate_up: Sequence[Tensor],
        down: Sequence[Tensor],
    ) -> None:
        self._kernels, self._config = kernels, config
        self.gate_up, self.down = matrices(gate_up, 2 * config.count), matrices(down, config.count)

    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        config, logits = self._config, logits.float()
        logits = logits + logits * 0  # an infinite logit must give NaN, and not pass for a sure one
        shares, chosen = logits[:, : config.count].softmax(1).topk(config.top_k)
        if config.normalizes:
            shares /= shares.sum(1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        in_use, sizes = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        groups = zip(in_use, x[order // config.top_k].split(sizes), strict=True)
        grouped = torch.cat([self._expert(expert, rows) for expert, rows in groups])
        results = torch.empty_like(grouped).index_copy_(0, order, grouped)
        out: Tensor = (results.view(*shares.shape, -1) * shares[:, :, None]).sum(1)
        if shared is not None:
            out += logits[:, -1:].sigmoid() * shared
        return out.to(x.dtype)

    def _expert(self, index: int, x: Tensor) -> Tensor:
        kernels, halves = self._kernels, self.gate_up[2 * index : 2 * index + 2]
        gate_up = torch.cat([kernels.matmul(x, [half], None) for half in halves], 1)
        return kernels.matmul(kernels.silu_mul(gate_up), [self.down[index]], None)

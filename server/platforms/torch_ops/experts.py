"""Routed experts in plain torch. They read the routing back, so a graph cannot capture them."""

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import Blocks, ExpertsLora, Kernels, LoraWeights, split_matrices


class TorchExperts:
    def __init__(
        self,
        kernels: Kernels[Tensor],
        config: ExpertsConfig,
        gate_up: Blocks[Tensor],
        down: Blocks[Tensor],
    ):
        self._kernels, self._config = kernels, config
        self.gate_up = split_matrices(gate_up, 2 * config.count)
        self.down = split_matrices(down, config.count)

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        shared: Tensor | None,
        lora: ExpertsLora[Tensor] | None = None,
    ) -> Tensor:
        config, logits = self._config, logits.float()
        logits = logits + logits * 0  # an infinite logit must give NaN, not a certain choice
        topk_weights, topk_ids = logits[:, : config.count].softmax(1).topk(config.top_k)
        if config.normalizes:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        experts, order = topk_ids.flatten().sort(stable=True)
        active, sizes = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        groups = zip(active, (order // config.top_k).split(sizes), strict=True)
        sorted_out = torch.cat([self._expert(expert, x, rows, lora) for expert, rows in groups])
        expert_out = torch.empty_like(sorted_out).index_copy_(0, order, sorted_out)
        out: Tensor = (expert_out.view(*topk_weights.shape, -1) * topk_weights[:, :, None]).sum(1)
        if shared is not None:
            out += logits[:, -1:].sigmoid() * shared
        return out.to(x.dtype)

    def _expert(
        self, index: int, x: Tensor, rows: Tensor, lora: ExpertsLora[Tensor] | None
    ) -> Tensor:
        gate_up = self._gate_up(index, x := x[rows])
        if lora is None or lora.adapter_slots is None:
            return self._down(index, self._kernels.silu_mul(gate_up))
        adapters, count = self._kernels.lora(lora.adapter_slots[rows]), self._config.count
        adapters.add(x, gate_up, _one_expert(lora.gate_up, index, count))
        out = self._down(index, inner := self._kernels.silu_mul(gate_up))
        adapters.add(inner, out, _one_expert(lora.down, index, count))
        return out

    def _gate_up(self, index: int, x: Tensor) -> Tensor:
        halves = self.gate_up[2 * index : 2 * index + 2]
        return torch.cat([self._kernels.matmul(x, [half], None) for half in halves], 1)

    def _down(self, index: int, x: Tensor) -> Tensor:
        return self._kernels.matmul(x, [self.down[index]], None)


def _one_expert(weights: LoraWeights[Tensor], index: int, count: int) -> LoraWeights[Tensor]:
    return weights._replace(a=weights.a[index::count], b=weights.b[index::count])

"""LoRA in plain torch. It reads the adapter slots back, so it synchronizes with the device."""

from itertools import pairwise

from torch import Tensor

from server.core.kernels import LoraWeights


class TorchLora:
    def __init__(self, adapter_slots: Tensor) -> None:
        in_use = set(adapter_slots.tolist()) - {0}
        self._rows = {slot: (adapter_slots == slot).nonzero()[:, 0] for slot in in_use}

    def __call__(self, x: Tensor, y: Tensor, weights: LoraWeights[Tensor]) -> None:
        ranks = weights.ranks.tolist()
        for slot, rows in self._rows.items():
            inputs = x.index_select(0, rows)
            for part, (start, stop) in enumerate(pairwise(weights.host_edges)):
                if rank := ranks[slot - 1][part]:
                    a = weights.a[slot - 1, part, :rank].to(x.dtype)
                    b = weights.b[slot - 1, :rank, start:stop].to(x.dtype)
                    y[:, start:stop].index_add_(0, rows, inputs @ a.t() @ b)

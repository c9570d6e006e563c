"""LoRA in plain torch. It reads the adapter slots back, so it synchronizes with the device."""

from itertools import pairwise

from torch import Tensor

from server.core.kernels import LoraWeights, SavedMatrices


class TorchLora:
    def __init__(self, adapter_slots: Tensor) -> None:
        in_use = set(adapter_slots.tolist()) - {0}
        self._rows = {slot: (adapter_slots == slot).nonzero()[:, 0] for slot in in_use}

    def add(self, x: Tensor, y: Tensor, weights: LoraWeights[Tensor]) -> None:
        ranks = weights.ranks.tolist()
        for slot, rows in self._rows.items():
            inputs = x.index_select(0, rows)
            for part, (start, stop) in enumerate(pairwise(weights.host_edges)):
                if rank := ranks[slot - 1][part]:
                    a = weights.a[slot - 1, part, :rank].to(x.dtype)
                    b = weights.b[slot - 1, :rank, start:stop].to(x.dtype)
                    y[:, start:stop].index_add_(0, rows, inputs @ a.t() @ b)

    def add_embedding(
        self, input_ids: Tensor, y: Tensor, weights: LoraWeights[Tensor], vocab_start: int
    ) -> None:
        ranks = weights.ranks.tolist()
        for slot in self._rows:
            rows, tokens = self._tokens(slot, input_ids - vocab_start, weights.a.shape[3])
            rank = ranks[slot - 1][0]
            a, b = weights.a[slot - 1, 0, :rank, tokens], weights.b[slot - 1, :rank]
            y.index_add_(0, rows, a.t().to(y.dtype) @ b.to(y.dtype))

    def replace_embedding(
        self, input_ids: Tensor, y: Tensor, saved: SavedMatrices[Tensor], vocab_start: int
    ) -> None:
        for slot in self._slots_with(saved):
            rows, tokens = self._tokens(slot, input_ids - vocab_start, saved.matrices.shape[1])
            y[rows] = saved.matrices[slot - 1, tokens].to(y.dtype)

    def replace_logits(self, x: Tensor, y: Tensor, saved: SavedMatrices[Tensor]) -> None:
        for slot in self._slots_with(saved):
            rows = self._rows[slot]
            y[rows] = x[rows] @ saved.matrices[slot - 1].to(x.dtype).t()

    def _slots_with(self, saved: SavedMatrices[Tensor]) -> list[int]:
        is_present = saved.is_present.tolist()
        return [slot for slot in self._rows if is_present[slot - 1]]

    def _tokens(self, slot: int, tokens: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Return an adapter's rows whose tokens are in this rank's vocabulary, and those tokens."""
        rows = self._rows[slot]
        rows = rows[(tokens[rows] >= 0) & (tokens[rows] < vocab_size)]
        return rows, tokens[rows]

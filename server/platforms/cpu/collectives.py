"""Collectives between the C kernels. Each cuts a graph, and runs from Python at that point."""

import torch
from torch import Tensor

from server.platforms.collectives import TorchProcessGroup
from server.platforms.cpu.stream import Stream


class StreamGroup(TorchProcessGroup):
    description = "those of the C kernels"

    def __init__(self, rank: int, size: int, stream: Stream) -> None:
        super().__init__(rank, size, torch.device("cpu"))
        self._stream = stream

    def all_reduce(self, x: Tensor) -> Tensor:
        def add_in_rank_order(rows: int) -> None:
            # Gloo's ring adds in an order that depends on a row's place in the batch.
            first, *others = self.all_gather(x[:rows])
            x[:rows] = sum(others, first)

        if self.size > 1:
            self._stream.on_host(add_in_rank_order, len(x), x)
        return x

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        if self.size == 1:
            return x
        out, gather = self._stream.empty(len(x), total), super().all_gather_columns
        self._stream.on_host(lambda rows: out[:rows].copy_(gather(x[:rows], total)), len(x), x, out)
        return out

"""Collectives for the C kernels. A graph pauses at each one, and runs it from Python."""

from functools import partial

import torch
from torch import Tensor

from server.core.buffer import Buffer
from server.platforms.collectives import DistributedGroup
from server.platforms.cpu.stream import Stream
from server.platforms.torch_ops.buffers import as_tensor


class StreamGroup(DistributedGroup):
    description = "those of the C kernels"

    def __init__(self, rank: int, size: int, stream: Stream) -> None:
        super().__init__(rank, size, torch.device("cpu"))
        self._stream = stream

    def all_reduce(self, x: Buffer) -> Buffer:
        self._stream.on_host(partial(self._sum_in_rank_order, as_tensor(x)), len(x), x)
        return x

    def all_gather_columns(self, x: Buffer, total: int) -> Buffer:
        out = self._stream.empty(len(x), total)
        work = partial(self._gather_columns, as_tensor(x), as_tensor(out))
        self._stream.on_host(work, len(x), x, out)
        return out

    def _sum_in_rank_order(self, x: Tensor, rows: int) -> None:
        # Gloo's ring all-reduce adds in an order that depends on a row's position in the batch.
        first, *others = self.all_gather(x[:rows])
        x[:rows] = sum(others, first)

    def _gather_columns(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows].copy_(self.concatenate_columns(x[:rows], out.shape[1]))

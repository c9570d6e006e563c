"""`ProcessGroup` on torch.distributed: Gloo on the CPU, and NCCL on CUDA."""

from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

TIMEOUT = timedelta(days=1)  # the front times out first, and names the rank at fault


class DistributedGroup:
    """Connects the ranks. A subclass adds the collectives for its platform's buffers."""

    description: str  # nodes compare this, since all must use the same collectives

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size = rank, size
        self.backend = dist.Backend.default_device_backend_map[device.type]
        self.is_connected = False
        self.facts: Mapping[str, str] = {
            "torch": str(torch.__version__),
            "collectives": self.description,
        }
        self._device = device

    def connect(self, port: int, listener: int | None) -> None:
        store = dist.TCPStore(  # type: ignore[attr-defined]
            "127.0.0.1",
            port,
            self.size,
            is_master=self.rank == 0,
            timeout=TIMEOUT,
            master_listen_fd=listener,
        )
        self.join(store)

    def join(self, store: "dist.Store") -> None:  # type: ignore[name-defined]
        dist.init_process_group(
            self.backend,
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=TIMEOUT,
            device_id=None if self._device.index is None else self._device,
        )
        self.is_connected = True

    def all_reduce_min(self, value: int) -> int:
        if not self.is_connected:
            return value
        x = torch.tensor([value], device=self._device)
        dist.all_reduce(x, dist.ReduceOp.MIN)
        return int(x)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return parts

    def concatenate_columns(self, x: Tensor, total: int) -> Tensor:
        width = -(-total // self.size)
        padded = torch.nn.functional.pad(x, (0, width - x.shape[1]))
        return torch.cat(self.all_gather(padded), 1)[:, :total]


class TorchProcessGroup(DistributedGroup):
    description = "torch's"

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        return self.concatenate_columns(x, total)

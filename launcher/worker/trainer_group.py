"""The process group over which a trainer broadcasts weights, as it would to SGLang's ranks.

Trainers form it with torch's helper for process groups, over a store that is prefixed with the
group's name. This builds the same backend directly, so that it stays apart from our own group.
"""

import ipaddress
import os
from collections.abc import Sequence
from datetime import timedelta
from socket import getaddrinfo
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from launcher.ipc.network import address_towards
from launcher.worker.nodes.collectives import gloo_at, point_nccl_at
from server.core.buffer import Buffer, memory_of
from server.core.device import Device
from server.errors import LaunchError
from server.frontend.training import GroupOptions, SentTensor
from server.platforms.host_memory import Region

dist: Any = torch.distributed  # Its C++ classes have no complete types.


class TrainerGroup:
    """With NCCL the tensors arrive on the rank's GPU, and with Gloo on the host."""

    def __init__(self, options: GroupOptions, device: Device, timeout: float) -> None:
        self._ops, self._is_nccl = device.ops, options.backend == "nccl"
        self._torch_device = torch.device("cpu")
        if self._is_nccl:
            self._torch_device = getattr(device, "torch_device", self._torch_device)
            if self._torch_device.index is None:
                raise LaunchError('NCCL needs a GPU. On the CPU, use the backend "gloo".')
        self._host_memory: Region | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8)
        try:
            self._backend = self._connect(options, device.group, timedelta(seconds=timeout))
        except (RuntimeError, OSError) as error:
            where = f"{options.master_address} port {options.master_port}"
            raise LaunchError(f"Cannot join the group at {where}: {_first_line(error)}") from error

    def receive(self, tensors: Sequence[SentTensor], timeout: float) -> list[Buffer]:
        """Receive the tensors into one buffer, which the next call overwrites."""
        size = sum(tensor.padded_nbytes for tensor in tensors)
        if size > len(self._buffer):
            self._allocate(size)
        received: list[Buffer] = []
        offset = 0
        for tensor in tensors:
            values = self._broadcast(self._buffer[offset : offset + tensor.nbytes], tensor, timeout)
            offset += tensor.padded_nbytes
            on_host = not self._is_nccl
            received.append(
                self._ops.wrap(memory_of(values), tensor.dtype, tensor.shape) if on_host else values
            )
        return received

    def discard(self, tensors: Sequence[SentTensor], timeout: float) -> None:
        for tensor in tensors:
            self.receive([tensor], timeout)
        self.release_memory()

    def host_bytes_to_allocate(self, tensors: Sequence[SentTensor]) -> int:
        size = sum(tensor.padded_nbytes for tensor in tensors)
        return 0 if self._is_nccl else size - len(self._buffer)

    def release_memory(self) -> None:
        """Free a GPU buffer. Keep a host buffer, but let the kernel reclaim its pages.

        Faulting in new host memory would take longer than the next broadcast.
        """
        if self._host_memory is not None:
            self._host_memory.offer_to_system()
        else:
            self._buffer = torch.empty(0, dtype=torch.uint8)

    def _allocate(self, size: int) -> None:
        self._host_memory, self._buffer = None, torch.empty(0, dtype=torch.uint8)
        if self._is_nccl:
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._torch_device)
        else:
            self._host_memory = Region(size, huge_pages=True)
            self._buffer = torch.frombuffer(self._host_memory.memory, dtype=torch.uint8, count=size)

    def close(self) -> None:
        if self._is_nccl:
            self._backend.abort()  # A shutdown would wait for a trainer that may be gone.

    def _connect(self, options: GroupOptions, own_group: Any, timeout: timedelta) -> Any:
        master = str(getaddrinfo(options.master_address, options.master_port)[0][4][0])
        if self._is_nccl:
            _prepare_nccl(master, has_started=own_group.size > 1)
        store = dist.TCPStore(
            options.master_address, options.master_port, options.world_size, False, timeout
        )
        for prefix in (options.name, f"{options.name}/", f"{self._torch_device.type}/"):
            store = dist.PrefixStore(prefix, store)
        membership = store, options.rank_offset + own_group.rank, options.world_size
        if not self._is_nccl:
            return gloo_at(address_towards(master), *membership, timeout)
        return dist.ProcessGroupNCCL(*membership, timeout)

    def _broadcast(self, memory: Tensor, tensor: SentTensor, timeout: float) -> Tensor:
        values = memory.view(getattr(torch, tensor.dtype)).view(tensor.shape)
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=timeout)
        try:
            work = self._backend.broadcast([values], options)
            if self._is_nccl:  # NCCL blocks only if it is given a timeout.
                work.wait(options.timeout)
            else:
                work.wait()
        except RuntimeError as error:
            raise LaunchError(
                f"The sender was lost during the broadcast of {tensor.name}: {_first_line(error)}"
            ) from error
        return values


def _prepare_nccl(master: str, *, has_started: bool) -> None:
    """Choose the network interface that reaches the trainer, or raise if it is too late.

    NCCL reads the interface's name only once, so the ranks' own group may have fixed it already.
    """
    # By default a lost sender would end this process. With 2, NCCL only aborts the communicator.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    is_on_loopback = os.environ.get("NCCL_SOCKET_IFNAME") == "lo"
    address = address_towards(master)
    if not has_started:
        point_nccl_at(address)
    elif is_on_loopback and address != master and not ipaddress.ip_address(master).is_loopback:
        raise LaunchError(
            "This server's ranks use NCCL on loopback, so they cannot reach another machine. Start "
            'it with --enable-admin-routes and NCCL_SOCKET_IFNAME, or use the backend "gloo".'
        )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") + "."

"""What a rank asks of its device."""

import gc
from array import array
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from server.core.device import Device
from server.platforms.collectives import TorchProcessGroup
from server.platforms.host_memory import trim_heap

MASKED = -1e30  # below any logit, yet a row of them has a finite sum, so a NaN still shows
_MASKED_ROWS_AT_ONCE = 64


class DeviceOptions(NamedTuple):
    attention_backend: str
    rank: int = 0
    tp_size: int = 1
    base_gpu_id: int = 0
    dequantize: bool = False  # even what the device could multiply by as it is stored
    nnodes: int = 1

    @property
    def local_size(self) -> int:
        return self.tp_size // self.nnodes

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size


class TorchBackedDevice(Device):
    group: TorchProcessGroup

    def __init__(self) -> None:
        self.notes, self.warnings = [], []

    def quantized_kernels(self, method: str) -> Any:
        if method != "packed":
            return None
        from server.platforms.torch_ops.packed import TorchPackedKernels

        return TorchPackedKernels()

    def upload(self, host: Tensor) -> Tensor:
        """A step's inputs on the device, without waiting for the work before them."""
        return host

    def read_back(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The result waits for it, and for nothing launched later."""
        return lambda: tensor

    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's likeliest token, as int32, or -1 if the row is not finite."""
        return torch.where(logits.sum(1).isfinite(), logits.argmax(1), -1).int()

    def masker(self, masks: dict[int, bytes]) -> Callable[[Tensor], None]:
        """The result adds `MASKED` to each logit whose bit is clear. `masks` is by row."""
        data = bytearray().join([array("i", masks), *masks.values()])
        sent, count = self.upload(torch.frombuffer(data, dtype=torch.uint8)), len(masks)
        rows = sent[: 4 * count].view(torch.int32).split(_MASKED_ROWS_AT_ONCE)
        packed = sent[4 * count :].view(count, -1, 1).split(_MASKED_ROWS_AT_ONCE)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.torch_device)

        def mask(logits: Tensor) -> None:
            for places, part in zip(rows, packed, strict=True):
                barred = (~part >> shifts & 1).flatten(1)[:, : logits.shape[1]]
                logits.index_add_(0, places, barred.to(logits.dtype), alpha=MASKED)

        return mask

    def release_memory(self) -> None:
        """Hands back what the allocators keep for reuse."""
        gc.collect()  # a runner and its graphs refer to each other
        trim_heap()


def open_device(platform: str, options: DeviceOptions) -> TorchBackedDevice:
    torch.get_num_threads()  # fixes this thread's team, before commit's threads choose theirs
    device: TorchBackedDevice = import_module(f"server.platforms.{platform}.device").open_device(
        options
    )
    return device

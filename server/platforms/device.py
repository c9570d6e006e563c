"""What a rank asks of its device."""

import gc
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from server.core.kernels import Kernels, Recorder
from server.platforms.collectives import Group
from server.platforms.host_memory import trim_heap

TRANSFER_BYTES = 16 << 20  # the most that an uploader takes at once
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


class MemoryRequest(NamedTuple):
    """What the size of a KV pool depends on, in bytes for each rank."""

    weights: int
    context: int  # the keys and values of one whole context
    fraction: float | None  # --mem-fraction-static
    utilization: float | None  # --gpu-memory-utilization, which has to cover `working` too
    working: int  # what the largest step needs for a moment
    has_size: bool  # the user chose one, which has only to fit
    host_free: int
    host_reserve: int


class KVBudget(NamedTuple):
    free: int
    for_pool: float
    remedy: str


class Uploader:
    """Brings weights to their storage, from any thread. Host memory is simply filled."""

    def upload(self, fill: Callable[[Tensor], None], target: Tensor) -> None:
        """`fill` writes the values into a host tensor of the target's shape and type."""
        fill(target)

    def wait(self) -> None:
        """Until every upload has landed."""


class Device(ABC):
    canary_tokens: ClassVar[int]  # enough to meet every kernel; a page at most
    shares_cores: ClassVar[bool]  # background threads take time from the model
    is_asynchronous: bool  # a launch returns before its work is done, so the host can run ahead

    torch_device: torch.device
    group: Group

    def __init__(self) -> None:
        self.notes: list[str] = []  # these and the warnings are logged once, for rank 0
        self.warnings: list[str] = []

    @abstractmethod
    def kernels(self, dtype: torch.dtype) -> Kernels:
        """For a model whose weights have that type."""

    def quantized_kernels(self, method: str) -> Any:
        """What multiplies by weights as they are stored, or None.

        "packed" widens the weights as it reads them. "fp8" quantizes the activations too.
        """
        if method != "packed":
            return None
        from server.platforms.torch_ops.packed import TorchPackedKernels

        return TorchPackedKernels()

    @abstractmethod
    def recorder(self) -> Recorder | None:
        """None if these kernels cannot be recorded."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Storage that lasts."""

    def placeholder(self, shape: tuple[int, ...], dtype: torch.dtype, *, on_host: bool) -> Tensor:
        """For a weight whose values are still to come. One `on_host` is copied over at each use."""
        return self.zeros(shape, dtype)

    @abstractmethod
    def kv_budget(self, request: MemoryRequest) -> KVBudget:
        """Call it before the weights take their memory."""

    def uploader(self, threads: int) -> Uploader:
        """Call it once the storage exists."""
        return Uploader()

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

    def enter_thread(self) -> None:  # noqa: B027
        """Call it first on each new thread."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all that has been launched."""

    def release_memory(self) -> None:
        """Hands back what the allocators keep for reuse."""
        gc.collect()  # a runner and its graphs refer to each other
        trim_heap()


def open_device(platform: str, options: DeviceOptions) -> Device:
    torch.get_num_threads()  # fixes this thread's team, before commit's threads choose theirs
    device: Device = import_module(f"server.platforms.{platform}.device").open_device(options)
    return device

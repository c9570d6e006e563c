"""Opens a rank's device, and implements the parts of `Device` that are the same on all of them."""

import gc
from array import array
from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate, pairwise
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from server.core.device import Device, HostArrays, ReadBack
from server.core.sampler import Sampler, SamplerLimits
from server.platforms.collectives import TorchProcessGroup
from server.platforms.host_memory import trim_heap
from server.platforms.torch_ops.sampler import TorchSampler

# These are imported only for a quantized checkpoint.
_QUANTIZED_KERNELS = {
    "torch_packed": "server.platforms.torch_ops.packed:TorchPackedKernels",
    "native_packed": "server.platforms.cpu.packed:NativePackedKernels",
    "triton_packed": "server.platforms.cuda.packed:TritonPackedKernels",
    "cuda_fp8": "server.platforms.cuda.fp8",
    "triton_quantize_fp8": "server.platforms.cuda.kernels.quantize:quantize_fp8",
}


def import_quantized_kernels(name: str) -> Any:
    return resolve_name(_QUANTIZED_KERNELS[name])


class DeviceOptions(NamedTuple):
    attention_backend: str
    rank: int = 0
    tp_size: int = 1
    base_gpu_id: int = 0
    dequantize: bool = False  # even the weights that the device could use as they are stored
    nnodes: int = 1

    @property
    def local_size(self) -> int:
        return self.tp_size // self.nnodes

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size


class TorchReadBack:
    """Concatenates the tensors as 32-bit words. On the CPU, that is the whole transfer."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._typecodes = ["f" if tensor.is_floating_point() else "i" for tensor in tensors]
        self._offsets = [0, *accumulate([tensor.nbytes for tensor in tensors])]
        words = [tensor.view(torch.int32).flatten() for tensor in tensors]
        self._words = words[0] if len(words) == 1 else torch.cat(words)

    def wait(self) -> "list[array[Any]]":
        data = self._words.numpy().tobytes()
        parts = zip(self._typecodes, pairwise(self._offsets), strict=True)
        return [array(typecode, data[start:stop]) for typecode, (start, stop) in parts]


class TorchBackedDevice(Device):
    group: TorchProcessGroup

    def __init__(self) -> None:
        self.notes, self.warnings = [], []

    def sampler(self, limits: SamplerLimits) -> Sampler:
        return TorchSampler(self, limits)

    def upload(self, arrays: HostArrays) -> dict[str, Tensor]:
        # The float64 arrays go first, so that they are aligned.
        parts: list[array[Any]] = [array("d", values) for values in arrays.float64.values()]
        parts += [array("i", values) for values in arrays.int32.values()]
        words = self.to_device(torch.frombuffer(bytearray().join(parts), dtype=torch.int32))
        views = words.split_with_sizes([len(part) * part.itemsize // 4 for part in parts])
        tensors = dict(zip([*arrays.float64, *arrays.int32], views, strict=True))
        for name in arrays.float64:
            tensors[name] = tensors[name].view(torch.float64)
        return tensors

    def to_device(self, host: Tensor) -> Tensor:
        return host

    def read_back(self, tensors: Sequence[Tensor]) -> ReadBack:
        return TorchReadBack(tensors)

    def int_zeros(self, *shape: int) -> Tensor:
        return self.zeros(shape, torch.int32)

    def gather(self, source: Tensor, rows: Tensor) -> Tensor:
        return source.index_select(0, rows)

    def scatter(self, target: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> None:
        target.index_put_(indices, values.to(target.dtype))

    def sum_rows(self, x: Tensor, counts: list[int]) -> Tensor:
        if len(x) == len(counts):
            return x
        return torch.stack([group.sum(0) for group in x.split_with_sizes(counts)])

    def release_memory(self) -> None:
        gc.collect()  # a runner and its graphs refer to each other
        trim_heap()


def open_device(platform: str, options: DeviceOptions) -> TorchBackedDevice:
    torch.get_num_threads()  # fixes this thread's OpenMP team before commit's threads set theirs
    module = import_module(f"server.platforms.{platform}.device")
    device: TorchBackedDevice = module.open_device(options)
    return device

"""The CPU's implementation of `Device`."""

import os
from math import prod
from typing import Any

import torch
from torch import Tensor

from server.core.device import KVBudget, KVBudgetRequest
from server.core.kernels import Kernels, Recorder
from server.core.sampler import Sampler, SamplerLimits
from server.platforms.collectives import TorchProcessGroup
from server.platforms.cpu.collectives import StreamGroup
from server.platforms.cpu.fallback import FallbackKernels
from server.platforms.cpu.kernels import NativeKernels
from server.platforms.cpu.library import Library, load_library
from server.platforms.cpu.sampler import CpuSampler
from server.platforms.cpu.stream import Stream
from server.platforms.device import DeviceOptions, TorchBackedDevice, import_quantized_kernels
from server.platforms.host_memory import Region

# Cached prefixes eventually fill any pool, so the default pool holds only a few contexts.
_DEFAULT_CONTEXTS = 4
_MIN_MAPPED_BYTES = 1 << 16


def open_device(options: DeviceOptions) -> TorchBackedDevice:
    return CpuDevice(options, load_library(), _thread_count())


def _thread_count() -> int:
    """Prefer OMP_NUM_THREADS: torch obeys MKL_NUM_THREADS too, and stops at the physical cores."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() and int(value) else torch.get_num_threads()


class CpuDevice(TorchBackedDevice):
    canary_tokens = 1
    shares_cores = True
    is_asynchronous = False

    def __init__(self, options: DeviceOptions, library: Library | None, threads: int) -> None:
        super().__init__()
        self.torch_device = torch.device("cpu")
        self._sdpa = options.attention_backend == "torch_native"
        self._dequantizes = options.dequantize
        self._stream = Stream(library, threads) if library else None
        if self._stream is not None:
            self.group = StreamGroup(options.rank, options.tp_size, self._stream)
            instruction_set = self._stream.library.instruction_set
            self.notes.append(f"Kernels: {instruction_set}; threads: {threads}")
        else:
            self.group = TorchProcessGroup(options.rank, options.tp_size, self.torch_device)
            self.warnings.append(
                "The CPU kernels are not built, so the model runs on torch's operators, which are "
                "several times slower. Install a C compiler, and then reinstall launch-server."
            )

    def kernels(self, dtype: torch.dtype) -> Kernels:
        if self._stream is not None:
            return NativeKernels(self._stream, dtype, sdpa=self._sdpa)
        return FallbackKernels()

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes or method != "packed":
            return None
        if self._stream is None:
            return import_quantized_kernels("torch_packed")()
        return import_quantized_kernels("native_packed")(self._stream)

    def recorder(self) -> Recorder | None:
        return None if self._sdpa else self._stream

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := prod(shape) * dtype.itemsize) < _MIN_MAPPED_BYTES:
            return torch.zeros(shape, dtype=dtype)
        return Region(size).tensor(0, shape, dtype)

    def sampler(self, limits: SamplerLimits) -> Sampler:
        return CpuSampler(self, limits)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        free = request.host_free
        budget: float = free - request.host_reserve - request.weights
        if request.mem_fraction_static is not None:
            budget = free * request.mem_fraction_static - request.weights
        elif not request.has_explicit_size:
            budget = min(budget / 2, _DEFAULT_CONTEXTS * request.context)
        flag = "--mem-fraction-static"
        if request.gpu_memory_utilization:
            allowed = free * request.gpu_memory_utilization - request.host_reserve - request.weights
            budget, flag = min(budget, allowed), "--gpu-memory-utilization"
        return KVBudget(free, budget, f"Give the server more memory, or raise {flag}.")

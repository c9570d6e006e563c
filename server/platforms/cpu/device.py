"""The CPU as a rank's device."""

import os
from collections.abc import Callable
from functools import cached_property
from math import isfinite, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from server.core.device import KVBudget, KVBudgetRequest
from server.core.kernels import Kernels, Recorder
from server.platforms.collectives import TorchProcessGroup
from server.platforms.cpu.collectives import StreamGroup
from server.platforms.cpu.kernels import NativeKernels
from server.platforms.cpu.library import Library, load_library
from server.platforms.cpu.stream import Stream
from server.platforms.device import MASKED, DeviceOptions, TorchBackedDevice
from server.platforms.host_memory import Region

_CONTEXTS = 4  # cached prefixes fill any pool in time, so by default it holds no more than these
_SMALL_BYTES = 1 << 16


def open_device(options: DeviceOptions) -> TorchBackedDevice:
    return CpuDevice(options, load_library(), _thread_count())


def _thread_count() -> int:
    """Torch's own count would not do: it obeys MKL_NUM_THREADS, and stops at the physical cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else torch.get_num_threads()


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
            self.notes.append(
                f"Kernels: {self._stream.library.instruction_set}; threads: {threads}"
            )
        else:
            self.group = TorchProcessGroup(options.rank, options.tp_size, self.torch_device)
            self.warnings.append(
                "The CPU's kernels are not built, so torch's operators run with no graphs, several "
                "times slower. Install a C compiler, and then launch-server again."
            )

    def kernels(self, dtype: torch.dtype) -> Kernels:
        if self._stream is not None:
            return NativeKernels(self._stream, dtype, sdpa=self._sdpa)
        from server.platforms.cpu.fallback import FallbackKernels

        return FallbackKernels()

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes or method != "packed":
            return None
        if self._stream is None:
            return super().quantized_kernels(method)
        from server.platforms.cpu.packed import NativePackedKernels

        return NativePackedKernels(self._stream)

    def recorder(self) -> Recorder | None:
        return None if self._sdpa else self._stream

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := prod(shape) * dtype.itemsize) < _SMALL_BYTES:
            return torch.zeros(shape, dtype=dtype)
        return Region(size).tensor(0, shape, dtype)

    def argmax(self, logits: Tensor) -> Tensor:
        """Through NumPy, whose search is vectorized. torch's is not, and takes 8 times as long."""
        rows = logits.numpy()
        tokens = rows.argmax(1).astype("int32")
        for place, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            if not (isfinite(row[token]) and isfinite(row[row.argmin()])):  # both find a NaN
                tokens[place] = -1
        return torch.from_numpy(tokens)

    def masker(self, masks: dict[int, bytes]) -> Callable[[Tensor], None]:
        """Looks up eight logits' addends at a time, and a row at a time, to stay in the cache."""

        def mask(logits: Tensor) -> None:
            rows = logits.numpy()
            for place, bits in masks.items():
                addends = self._addends.take(np.frombuffer(bits, np.uint8), 0)
                rows[place] += addends.ravel()[: rows.shape[1]]

        return mask

    @cached_property
    def _addends(self) -> "np.typing.NDArray[np.float32]":
        """For each value of a mask's byte."""
        return np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, MASKED).astype(np.float32)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        free = request.host_free
        budget: float = free - request.host_reserve - request.weights
        if request.mem_fraction_static is not None:
            budget = free * request.mem_fraction_static - request.weights
        elif not request.has_explicit_size:
            budget = min(budget / 2, _CONTEXTS * request.context)
        share = "--mem-fraction-static"
        if request.gpu_memory_utilization:
            allowed = free * request.gpu_memory_utilization - request.host_reserve - request.weights
            budget, share = min(budget, allowed), "--gpu-memory-utilization"
        return KVBudget(free, budget, f"Give the server more memory, or raise {share}.")

"""The CPU's implementation of `Device`. With one rank, it does not import torch."""

import os
from array import array
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from server.core.buffer import Buffer, Shape, dtype_name
from server.core.device import Device, HostArrays, KVBudget, KVBudgetRequest, ReadBack
from server.core.kernels import Kernels, Recorder
from server.core.sampler import Sampler, SamplerLimits
from server.platforms.cpu import memory
from server.platforms.cpu.buffer import HostBuffer, HostOps, to_bytes
from server.platforms.cpu.kernels import NativeKernels
from server.platforms.cpu.library import Library, load_library
from server.platforms.cpu.sampler import CpuSampler
from server.platforms.cpu.stream import Stream
from server.platforms.device import DeviceOptions, SingleRank, import_optional
from server.platforms.host_memory import release_host_memory
from server.platforms.platform import require_torch


def open_device(options: DeviceOptions) -> Device:
    if library := load_library():
        return CpuDevice(options, library, _thread_count())
    require_torch("Running without the CPU's kernels", "reinstall launch-server with a C compiler")
    fallback: Device = import_optional("cpu_fallback")(options)
    return fallback


def _thread_count() -> int:
    """Read OMP_NUM_THREADS, which the front sets. Only the first of OpenMP's levels applies."""
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(value) if value.isdecimal() and int(value) else len(os.sched_getaffinity(0))


class _CopiedReadBack:
    def __init__(self, tensors: Sequence[Buffer]) -> None:
        typecodes = ["i" if dtype_name(tensor) == "int32" else "f" for tensor in tensors]
        self._arrays = list(map(array, typecodes, map(to_bytes, tensors)))

    def wait(self) -> "list[array[Any]]":
        return self._arrays


class CpuDevice(Device):
    canary_tokens = 1
    shares_cores = True
    is_asynchronous = False

    def __init__(self, options: DeviceOptions, library: Library, threads: int) -> None:
        self._sdpa = options.attention_backend == "torch_native"
        self._dequantizes = options.dequantize
        self._stream = stream = Stream(library, threads)
        self.kernels_version, self.typical_flops = library.instruction_set, 1e11 * threads
        self.ops, self.group = HostOps(), SingleRank()
        if options.tp_size > 1:
            self.group = import_optional("cpu_collectives")(options.rank, options.tp_size, stream)
        self.notes, self.warnings = [f"Kernels: {library.instruction_set}; threads: {threads}"], []

    def kernels(self, dtype: str) -> Kernels:
        return NativeKernels(self._stream, dtype, sdpa=self._sdpa)

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes or method != "packed":
            return None
        return import_optional("native_packed")(self._stream)

    def recorder(self) -> Recorder | None:
        return None if self._sdpa else self._stream

    def zeros(self, shape: Shape, dtype: str) -> Buffer:
        return memory.zeros(self.ops, shape, dtype)

    def agrees(self, logits: Buffer, expected: Buffer) -> bool:
        return self.ops.to_bytes(logits) == self.ops.to_bytes(expected)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        return memory.kv_budget(request)

    def sampler(self, limits: SamplerLimits) -> Sampler:
        return CpuSampler(self, self._stream, limits.vocab_size)

    def upload(self, arrays: HostArrays) -> dict[str, Buffer]:
        groups = ("i", arrays.int32), ("d", arrays.float64)
        return {
            name: HostBuffer.from_array(array(typecode, values))
            for typecode, group in groups
            for name, values in group.items()
        }

    def read_back(self, tensors: Sequence[Buffer]) -> ReadBack:
        return _CopiedReadBack(tensors)

    def gather(self, source: Buffer, rows: Buffer) -> Buffer:
        row_shape, size = source.shape[1:], source.itemsize
        out = self._stream.empty(len(rows), *row_shape, dtype=dtype_name(source))
        sizes = prod(row_shape) * size, source.stride()[0] * size
        self._stream.launch("gather_rows", len(rows), out, source[0], rows, *sizes)
        return out

    def scatter(self, target: Buffer, indices: tuple[Buffer, ...], values: Buffer) -> None:
        if dtype_name(target) == "int32":
            columns = indices[1] if len(indices) > 1 else None
            cells = indices[0], columns, target.stride()[0]
            self._stream.launch("scatter_ints", len(values), target, *cells, values)
        else:
            (rows,) = indices
            self.kernels("float32").scatter_rows(target, rows, values)

    def sum_rows(self, x: Buffer, counts: list[int]) -> Buffer:
        out = self._stream.empty(len(counts), width := x.shape[1])
        offsets = HostBuffer.from_array(array("i", accumulate(counts, initial=0)))
        self._stream.launch("sum_rows", len(counts), out, x, width, offsets)
        return out

    def release_memory(self) -> None:
        self._stream.release_scratch()
        release_host_memory()

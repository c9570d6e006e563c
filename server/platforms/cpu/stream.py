"""Where the C kernels are launched: run at once on the thread pool, or recorded into a graph."""

import mmap
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from server.core.kernels import Graph
from server.errors import LaunchError
from server.platforms.cpu.library import Library


class AddressTable:
    """For a kernel that reads any of many tensors. The table is bytes, so it cannot change."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        assert all(tensor.is_contiguous() for tensor in tensors)
        self.tensors = tuple(tensors)
        packed = struct.pack(f"{len(tensors)}q", *(tensor.data_ptr() for tensor in tensors))
        self._table = np.frombuffer(packed, np.int64)

    def addresses(self) -> list[int]:
        addresses: list[int] = self._table.tolist()
        return addresses

    def data_ptr(self) -> int:
        return self._table.ctypes.data


Argument = Tensor | AddressTable | int | float | None
HostWork = Callable[[int], object]  # takes the number of rows in use

_CALL_BYTES = 8 * 24  # the size of `struct call`


class Stream:
    """It is also the CPU's `Recorder`."""

    pads = False
    tolerance = 0.0

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self._pool = library.pool_open(threads)
        if not self._pool:
            raise LaunchError(f"Cannot start {threads} threads. Lower OMP_NUM_THREADS.")
        weakref.finalize(self, library.pool_close, self._pool).atexit = False
        self._kernels: dict[str, int] = {}
        self._recording: _Recording | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is None:
            return torch.empty(shape, dtype=dtype)
        return self._recording.empty(shape, dtype)

    def launch(self, kernel: str, rows: int, *arguments: Argument) -> None:
        """The arguments are the fields of the kernel's struct in `csrc`, in order."""
        if kernel not in self._kernels:
            self._kernels[kernel] = self.library.kernel(kernel, len(arguments))
        call = _pack(self._kernels[kernel], arguments)
        if self._recording is None:
            self._run(call, rows)
        else:
            self._recording.add(call, arguments)

    def on_host(self, work: HostWork, rows: int, *tensors: Tensor) -> None:
        """Python work on those tensors, such as a collective. A graph is cut there."""
        if self._recording is None:
            work(rows)
        else:
            self._recording.add(work, tensors)

    def record(self, step: Callable[[], Tensor]) -> Graph:
        """Nothing runs, and no weight is read. The graph serves any number of its first rows."""
        self._recording = recording = _Recording()
        try:
            output = step()
        finally:
            self._recording = None

        def replay(rows: int) -> Tensor:
            for segment in recording.segments:
                if isinstance(segment, bytes):
                    self._run(segment, rows)
                else:
                    segment(rows)
            return output[:rows]

        return Graph(replay, frozenset(recording.addresses))

    def _run(self, calls: bytes, rows: int) -> None:
        self.library.pool_run(self._pool, calls, len(calls) // _CALL_BYTES, rows)


class _Recording:
    """A graph's calls and its own memory, which later calls reuse once a tensor has died."""

    def __init__(self) -> None:
        self.segments: list[bytes | HostWork] = []
        self.addresses: set[int] = set()
        self._tables: list[AddressTable] = []  # kept alive, since the calls point to them
        self._blocks: dict[int, mmap.mmap] = {}  # by address
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        free = self._free[size]
        block = free.pop() if free else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        view = memoryview(block)  # the storage holds this for as long as any tensor uses it
        weakref.finalize(view, free.append, block).atexit = False
        tensor = torch.frombuffer(view, dtype=dtype).view(shape)
        self._blocks[tensor.data_ptr()] = block
        return tensor

    def add(self, work: bytes | HostWork, arguments: tuple[Argument, ...]) -> None:
        for tensor in arguments:
            if isinstance(tensor, Tensor) and tensor.data_ptr() not in self._blocks:
                self.addresses.add(tensor.data_ptr())
            elif isinstance(tensor, AddressTable):
                self._tables.append(tensor)
                self.addresses.update(tensor.addresses())
        if isinstance(work, bytes) and self.segments and isinstance(self.segments[-1], bytes):
            self.segments[-1] += work
        else:
            self.segments.append(work)


def _pack(kernel: int, arguments: tuple[Argument, ...]) -> bytes:
    layout, values = "q", list[int | float]((kernel,))
    for argument in arguments:
        layout += "d" if isinstance(argument, float) else "q"
        if argument is None or isinstance(argument, int | float):
            values.append(argument or 0)
        else:
            assert isinstance(argument, AddressTable) or argument.is_contiguous()
            values.append(argument.data_ptr())
    return struct.pack(layout, *values).ljust(_CALL_BYTES, b"\0")

"""Launches the C kernels: either immediately on the thread pool, or by recording a graph."""

import struct
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod

from server.core.buffer import ITEMSIZE, Buffer
from server.core.kernels import Graph
from server.errors import LaunchError
from server.platforms.cpu.buffer import HostBuffer, address_of
from server.platforms.cpu.library import Library
from server.platforms.cpu.scratch import ScratchPool

_CALL_BYTES = 8 * 24  # sizeof(struct call)
_MAX_KEPT_BYTES = 32 << 20  # a larger activation is rare, so its memory goes back to the system


class AddressTable:
    """An array of buffer addresses for a kernel. It is backed by `bytes`, so it is immutable."""

    def __init__(self, tensors: Sequence[Buffer]) -> None:
        assert all(tensor.is_contiguous() for tensor in tensors)
        self.tensors = tuple(tensors)
        self._table = array("q", [tensor.data_ptr() for tensor in tensors]).tobytes()

    def addresses(self) -> list[int]:
        return array("q", self._table).tolist()

    @cached_property
    def address(self) -> int:
        return address_of(self._table)


Argument = Buffer | AddressTable | int | float | None
HostWork = Callable[[int], object]  # takes the number of rows in use


class Stream:
    """A pool of kernel threads, and the CPU's `Recorder`. Inside `record`, no launch runs."""

    pads = False
    is_exact = True

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self._pool = library.pool_open(threads)
        if not self._pool:
            raise LaunchError(f"Cannot start {threads} threads. Lower OMP_NUM_THREADS.")
        weakref.finalize(self, library.pool_close, self._pool).atexit = False
        self._kernels: dict[str, bytes] = {}  # packed addresses
        self._scratch = ScratchPool()
        self._recording: _Recording | None = None

    def empty(self, *shape: int, dtype: str = "float32") -> Buffer:
        if self._recording is not None:
            return self._recording.scratch.empty(shape, dtype)
        if prod(shape) * ITEMSIZE[dtype] > _MAX_KEPT_BYTES:
            return HostBuffer.empty(shape, dtype)
        return self._scratch.empty(shape, dtype)

    def release_scratch(self) -> None:
        self._scratch = ScratchPool()

    def launch(self, kernel: str, rows: int, *arguments: Argument) -> None:
        """Run or record a kernel. `arguments` are the fields of its struct in `csrc`, in order."""
        self.launch_each((kernel,), rows, *arguments)

    def launch_each(self, kernels: Sequence[str], rows: int, *arguments: Argument) -> None:
        """Launch kernels that take the same arguments, in order, and pack those only once."""
        calls, packed = b"", _pack_arguments(arguments)
        for kernel in kernels:
            if kernel not in self._kernels:
                address = self.library.kernel(kernel, len(arguments))
                self._kernels[kernel] = struct.pack("q", address)
            calls += (self._kernels[kernel] + packed).ljust(_CALL_BYTES, b"\0")
        if self._recording is None:
            self._run(calls, rows)
        else:
            self._recording.add(calls, arguments)

    def on_host(self, work: HostWork, rows: int, *tensors: Buffer) -> None:
        """Run or record Python work that uses `tensors`, such as a collective."""
        if self._recording is None:
            work(rows)
        else:
            self._recording.add(work, tensors)

    def record(self, step: Callable[[], Buffer]) -> Graph:
        """Record `step` without reading any weight. The graph serves any smaller batch too."""
        self._recording = recording = _Recording()
        try:
            output = step()
        finally:
            self._recording = None
        return Graph(partial(self._replay, recording, output), frozenset(recording.addresses))

    def _replay(self, recording: "_Recording", output: Buffer, rows: int) -> Buffer:
        for segment in recording.segments:
            if isinstance(segment, bytes):
                self._run(segment, rows)
            else:
                segment(rows)
        return output[:rows]

    def _run(self, calls: bytes, rows: int) -> None:
        self.library.pool_run(self._pool, calls, len(calls) // _CALL_BYTES, rows)


class _Recording:
    """A graph's calls and scratch memory. A block is reused only after its last view is freed."""

    def __init__(self) -> None:
        self.segments: list[bytes | HostWork] = []
        self.addresses: set[int] = set()
        self._tables: list[AddressTable] = []  # kept alive, since the calls point to them
        self.scratch = ScratchPool()

    def add(self, work: bytes | HostWork, arguments: tuple[Argument, ...]) -> None:
        for argument in arguments:
            if (
                isinstance(argument, HostBuffer)
                and argument.data_ptr() not in self.scratch.addresses
            ):
                self.addresses.add(argument.data_ptr())
            elif isinstance(argument, AddressTable):
                self._tables.append(argument)
                self.addresses.update(argument.addresses())
        if isinstance(work, bytes) and self.segments and isinstance(self.segments[-1], bytes):
            self.segments[-1] += work
        else:
            self.segments.append(work)


def _pack_arguments(arguments: tuple[Argument, ...]) -> bytes:
    """Pack arguments as 8-byte words. The common types are checked first, for speed."""
    words = array("q")
    for argument in arguments:
        if isinstance(argument, int):
            words.append(argument)
        elif argument is None:
            words.append(0)
        elif isinstance(argument, float):
            words.frombytes(struct.pack("d", argument))
        elif isinstance(argument, AddressTable):
            words.append(argument.address)
        else:
            assert argument.is_contiguous()
            words.append(argument.data_ptr())
    return words.tobytes()

"""The CPU's `Buffer`: a strided view of host memory, which `csrc/convert.c` copies and casts."""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import prod
from typing import Any, Self

from server.core.buffer import (
    ITEMSIZE,
    Buffer,
    BufferOps,
    Index,
    Memory,
    Shape,
    dtype_name,
    extent,
    row_major,
)
from server.platforms.cpu.library import Library, load_library

_COMPUTE_DTYPES = "float32", "bfloat16", "float16"
# `enum dtype` in kernel.h, and then `enum stored_dtype` in convert.c.
_DTYPE_CODES: dict[object, int] = {
    name: code for code, name in enumerate((*_COMPUTE_DTYPES, "float64", "float8_e4m3fn", "int32"))
}
_TYPECODES = {"i": "int32", "f": "float32", "d": "float64"}
_CACHE_LINE = 64

_libc = ctypes.PyDLL(None)  # holds the GIL, since these calls are too short to be worth a handover
_aligned_alloc = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(
    ("aligned_alloc", _libc)
)
_free = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("free", _libc))


class _Allocation:
    """Uninitialized memory. A `bytearray` would be zeroed, and not aligned to a cache line."""

    __slots__ = ("address",)
    _free = _free  # the module's own name may be gone when the interpreter exits

    def __init__(self, size: int) -> None:
        self.address: int = _aligned_alloc(_CACHE_LINE, size + -size % _CACHE_LINE or _CACHE_LINE)
        if not self.address:
            raise MemoryError(f"Cannot allocate {size} bytes.")

    def __del__(self) -> None:
        self._free(self.address)


class HostBuffer:
    """An immutable strided view. It keeps `owner` alive, which owns the memory."""

    __slots__ = ("_address", "_offset", "_stride", "dtype", "itemsize", "owner", "shape")
    device = "cpu"

    def __init__(
        self, owner: object, address: int, dtype: str, shape: Shape, stride: Shape, offset: int = 0
    ) -> None:
        self.owner, self.dtype, self.itemsize, self.shape = owner, dtype, ITEMSIZE[dtype], shape
        self._address, self._stride, self._offset = address, stride, offset

    @classmethod
    def empty(cls, shape: Shape, dtype: str) -> Self:
        memory = _Allocation(prod(shape) * ITEMSIZE[dtype])
        return cls(memory, memory.address, dtype, shape, row_major(shape))

    @classmethod
    def wrap(cls, memory: Memory, dtype: str, shape: Shape, stride: Shape | None = None) -> Self:
        stride = row_major(shape) if stride is None else stride

        start = ctypes.c_char.from_buffer(memory)  # stops the memory from being resized or closed
        if extent(shape, stride) * ITEMSIZE[dtype] > memoryview(memory).nbytes:
            raise ValueError(f"The memory is too small for {dtype} {list(shape)}.")
        return cls((memory, start), ctypes.addressof(start), dtype, shape, stride)

    @classmethod
    def from_array(cls, values: "array[Any]") -> Self:
        """View an array, which the caller must not resize afterwards."""
        address, length = values.buffer_info()
        return cls(values, address, _TYPECODES[values.typecode], (length,), (1,))

    def data_ptr(self) -> int:
        return self._address + self._offset * self.itemsize

    def stride(self) -> Shape:
        return self._stride

    def storage_offset(self) -> int:
        return self._offset

    def is_contiguous(self) -> bool:
        if len(self.shape) == 2 and self._stride == (self.shape[1], 1):  # every launch asks this
            return True
        expected = 1
        for size, step in zip(self.shape[::-1], self._stride[::-1], strict=True):
            if size > 1 and step != expected:
                return False
            expected *= size
        return True

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> "HostBuffer":
        indices = index if isinstance(index, tuple) else (index,)
        offset, shape, stride = self._offset, [], []
        for dimension, item in enumerate(indices):
            chosen, step = range(self.shape[dimension])[item], self._stride[dimension]
            if isinstance(chosen, int):
                offset += chosen * step
            else:
                offset += chosen.start * step
                shape.append(len(chosen))
                stride.append(chosen.step * step)
        rest = slice(len(indices), None)
        layout = (*shape, *self.shape[rest]), (*stride, *self._stride[rest])
        return HostBuffer(self.owner, self._address, self.dtype, *layout, offset)

    def view(self, shape: Sequence[int]) -> "HostBuffer":
        assert self.is_contiguous() and prod(shape) == prod(self.shape)
        layout = tuple(shape), row_major(shape)
        return HostBuffer(self.owner, self._address, self.dtype, *layout, self._offset)

    def copy_(self, source: Buffer, non_blocking: bool = False) -> Self:
        """Copy at once. `non_blocking` is only a permission, for devices that can use it."""
        assert source.shape == self.shape
        if source.dtype == self.dtype:
            types = 0, 0  # equal types are copied as bytes, so they need no code
        else:
            types = dtype_code(self), dtype_code(source)
            assert self.dtype in _COMPUTE_DTYPES and source.dtype != "int32"
        _library().convert(_pack_view(self, types[0]), _pack_view(source, types[1]))
        return self

    def fill_(self, value: float) -> Self:
        code, dtype = ("i", "int32") if self.dtype == "int32" else ("f", "float32")
        element = bytearray(struct.pack(code, value))
        return self.copy_(HostBuffer.wrap(element, dtype, self.shape, (0,) * len(self.shape)))


class HostOps(BufferOps):
    def empty(self, shape: Shape, dtype: str) -> Buffer:
        return HostBuffer.empty(shape, dtype)

    def wrap(self, memory: Memory, dtype: str, shape: Shape, stride: Shape | None = None) -> Buffer:
        return HostBuffer.wrap(memory, dtype, shape, stride)

    def value_range(self, buffer: Buffer) -> tuple[float, float]:
        limits = (ctypes.c_double * 2)()
        if buffer.is_contiguous():  # The scan reduces its vectors at the end of each row.
            buffer = buffer.view((prod(buffer.shape),))
        _library().value_range(_pack_view(buffer, dtype_code(buffer)), limits)
        return limits[0], limits[1]

    def to_bytes(self, buffer: Buffer) -> bytes:
        return to_bytes(buffer)

    def inference_mode(self) -> AbstractContextManager[object]:
        return nullcontext()

    def use_one_core(self) -> None:
        """Do nothing, since these operations always run on the calling thread."""


def dtype_code(buffer: Buffer) -> int:
    return _DTYPE_CODES[buffer.dtype]


def address_of(content: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value or 0


def to_bytes(buffer: Buffer) -> bytes:
    if not buffer.is_contiguous():
        buffer = HostBuffer.empty(buffer.shape, dtype_name(buffer)).copy_(buffer)
    return ctypes.string_at(buffer.data_ptr(), prod(buffer.shape) * buffer.itemsize)


def _pack_view(buffer: Buffer, dtype: int) -> bytes:
    """Pack the fields of `struct view`."""
    fields = [buffer.data_ptr(), dtype, buffer.itemsize, len(buffer.shape)]
    for dimension in zip(buffer.shape, buffer.stride(), strict=True):
        fields += dimension
    return struct.pack(f"{len(fields)}q", *fields)


@cache
def _library() -> Library:
    library = load_library()
    assert library is not None  # without the kernels, the device uses torch's tensors
    return library

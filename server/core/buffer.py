"""`Buffer`, the only view of memory that the layers, the engine and the worker have.

A buffer has no arithmetic, so every computation goes through the platform. On CUDA a buffer is a
`torch.Tensor`. The CPU has a class of its own, which saves a rank from importing torch.
"""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import isfinite
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

INTEGERS = ("int32", "int8", "uint8")  # the types of weights that are finite whatever their bits
ITEMSIZE = {  # keyed by torch's names, which are the project's names for dtypes
    **dict.fromkeys(("float64", "int64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("bfloat16", "float16", "int16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "int8", "uint8"), 1),
}

Shape = tuple[int, ...]
Index = int | slice | tuple[int | slice, ...]
Memory = bytearray | memoryview


class Buffer(Protocol):
    """An array in the memory of the device or of the host. Strides and offsets count elements."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> object:
        """The platform's own object for the element type. `dtype_name` gives its name."""

    @property
    def device(self) -> object: ...

    @property
    def itemsize(self) -> int: ...

    def data_ptr(self) -> int: ...

    def stride(self) -> Shape: ...

    def storage_offset(self) -> Any: ...

    def is_contiguous(self) -> bool: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Index, /) -> Self:
        """Return a view. An integer drops its dimension."""

    def view(self, shape: Sequence[int], /) -> Self:
        """Return a contiguous buffer's elements in another shape."""

    def copy_(self, source: Any, /, non_blocking: bool = False) -> Self:
        """Copy from a buffer of the same platform and shape, and cast between float types."""

    def fill_(self, value: float, /) -> Self: ...


# The buffer type of an interface: a platform's own class, or `Buffer` by default.
if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    B = TypeVarWithDefault("B", bound=Buffer, default=Buffer)
else:
    B = TypeVar("B")


def dtype_name(buffer: Buffer) -> str:
    return str(buffer.dtype).removeprefix("torch.")


def row_major(shape: Sequence[int]) -> Shape:
    """Return the strides of a contiguous array."""
    stride = [1] * len(shape)
    for dimension in range(len(shape) - 1, 0, -1):
        stride[dimension - 1] = stride[dimension] * shape[dimension]
    return tuple(stride)


def extent(shape: Shape, stride: Shape) -> int:
    """Count the elements from an array's first to its last, with any gaps between them."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def memory_of(buffer: Buffer) -> memoryview:
    """View the bytes of a buffer in host memory, with any gaps. The view keeps the buffer alive."""
    size = extent(buffer.shape, buffer.stride()) * buffer.itemsize
    memory = (ctypes.c_char * size).from_address(buffer.data_ptr())
    vars(memory)["owner"] = buffer
    return memoryview(memory).cast("B")


def split_rows(buffer: B, heights: Sequence[int]) -> list[B]:
    """Return consecutive views with these numbers of rows."""
    views, start = [], 0
    for height in heights:
        views.append(buffer[start : (start := start + height)])
    return views


class BufferOps(Protocol[B]):
    """What loading and verification do with buffers. Any thread may call these, and they block."""

    def empty(self, shape: Shape, dtype: str) -> B:
        """Allocate host memory."""

    def wrap(self, memory: Memory, dtype: str, shape: Shape, stride: Shape | None = None) -> B:
        """View host memory as a buffer, which keeps the memory alive."""

    def value_range(self, buffer: B) -> tuple[float, float]:
        """Return the smallest and the largest value. Both are NaN if any value is."""

    def is_finite(self, buffer: B) -> bool:
        return all(map(isfinite, self.value_range(buffer)))

    def to_bytes(self, buffer: B) -> bytes:
        """Return the elements in row-major order."""

    def join_bytes(self, buffers: Sequence[B]) -> bytes:
        """Concatenate the bytes of buffers that differ only in their heights."""
        return b"".join(map(self.to_bytes, buffers))

    def inference_mode(self) -> AbstractContextManager[object]:
        """Return the context that a thread must be in while it uses buffers."""

    def use_one_core(self) -> None:
        """Disable intra-op threads for the calling thread, which belongs to a thread pool."""

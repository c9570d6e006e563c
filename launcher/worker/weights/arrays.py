"""Converts between host buffers and NumPy, for the few weights that need arithmetic to load."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from server.core.buffer import Buffer, BufferOps, dtype_name


def to_numpy(ops: BufferOps, buffer: Buffer) -> NDArray[Any]:
    """Return a copy: int32 stays as it is, and every float type becomes float32."""
    values = np.empty(buffer.shape, np.int32 if dtype_name(buffer) == "int32" else np.float32)
    from_numpy(ops, values).copy_(buffer)
    return values


def from_numpy(ops: BufferOps, values: NDArray[Any]) -> Buffer:
    """View a contiguous array, or a contiguous copy of any other."""
    return ops.wrap(np.ascontiguousarray(values).data, values.dtype.name, values.shape)

"""Converts between host buffers and NumPy, for the few weights that need arithmetic to load."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from server.core.buffer import INTEGERS, Buffer, BufferOps, dtype_name


def to_numpy(ops: BufferOps, buffer: Buffer) -> NDArray[Any]:
    """Return a copy: integers stay as they are, and every float type becomes float32."""
    dtype = dtype_name(buffer)
    values = np.empty(buffer.shape, dtype if dtype in INTEGERS else "float32")
    from_numpy(ops, values).copy_(buffer)
    return values


def from_numpy(ops: BufferOps, values: NDArray[Any]) -> Buffer:
    """View a contiguous array, or a contiguous copy of any other."""
    return ops.wrap(np.ascontiguousarray(values).data, values.dtype.name, values.shape)

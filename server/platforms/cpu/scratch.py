"""Memory for a step's activations, which `Stream` reuses from one kernel and step to the next.

malloc would return the large blocks to the system at once, and faulting their pages in again takes
a sixth of a small model's prefill.
"""

import ctypes
import mmap
from collections import defaultdict
from math import prod

from server.core.buffer import ITEMSIZE, Shape, row_major
from server.platforms.cpu.buffer import HostBuffer


class _Block:
    """Pages that take no memory until they are written."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))


class _Lease:
    """The owner of a buffer. It returns the block to its free list once the last view is gone."""

    __slots__ = ("_block", "_free")

    def __init__(self, block: _Block, free: list[_Block]) -> None:
        self._block, self._free = block, free

    def __del__(self) -> None:
        self._free.append(self._block)


class ScratchPool:
    """Keeps every block that it has made. Any thread may allocate."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()  # of the blocks
        self._free: defaultdict[int, list[_Block]] = defaultdict(list)  # by size

    def empty(self, shape: Shape, dtype: str) -> HostBuffer:
        # Sizes are powers of two, so that batches of any size share a few blocks.
        size = 1 << (max(prod(shape) * ITEMSIZE[dtype], mmap.PAGESIZE) - 1).bit_length()
        free = self._free[size]
        try:
            block = free.pop()  # the last one to be freed is the likeliest to be in the cache
        except IndexError:
            block = _Block(size)
            self.addresses.add(block.address)
        return HostBuffer(_Lease(block, free), block.address, dtype, shape, row_major(shape))

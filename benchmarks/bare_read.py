"""Reads files into memory and does nothing else, which is the limit of any cold start.

    python benchmarks/bare_read.py METHOD FILE...

It prints the seconds that the read took, without the start of Python. Which method is fastest
depends on the disk and the kernel, so `benchmarks.startup` tries them all first.
"""

import ctypes
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PIECE = 16 << 20
THREADS = 8
MADV_POPULATE_READ = 22
LIBC = ctypes.CDLL(None, use_errno=True)


class SendFile:
    """Fills the page cache by sending the file to /dev/null, which copies nothing."""

    def __init__(self, path):
        self._file, self._sink = os.open(path, os.O_RDONLY), os.open(os.devnull, os.O_WRONLY)

    def read(self, offset, length):
        return os.sendfile(self._sink, self._file, offset, length)


class Populate:
    """Fills the page cache through a mapping, in huge pages if the file system has them."""

    def __init__(self, path):
        self._mapping = mmap.mmap(os.open(path, os.O_RDONLY), 0, access=mmap.ACCESS_COPY)
        self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def read(self, offset, length):
        # `mmap.madvise` would hold the GIL.
        start = ctypes.c_void_p(self._address + offset)
        if LIBC.madvise(start, ctypes.c_size_t(length), MADV_POPULATE_READ):
            raise OSError(ctypes.get_errno(), "madvise failed")
        return length


class Direct:
    """Bypasses the page cache, and reads into private huge pages."""

    def __init__(self, path):
        self._file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        memory = mmap.mmap(-1, os.path.getsize(path) + PIECE, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = memoryview(memory)

    def read(self, offset, length):
        return os.preadv(self._file, [self._memory[offset : offset + PIECE]], offset)


METHODS = {"sendfile": SendFile, "mmap": Populate, "direct": Direct}


def read_files(method, paths):
    """Read every byte, and return the readers, which hold the memory."""
    readers, sizes = list(map(METHODS[method], paths)), list(map(os.path.getsize, paths))
    with ThreadPoolExecutor(THREADS) as pool:
        reads = [
            pool.submit(reader.read, offset, min(PIECE, size - offset))
            for reader, size in zip(readers, sizes, strict=True)
            for offset in range(0, size, PIECE)
        ]
    if sum(read.result() for read in reads) != sum(sizes):
        raise OSError("a read was cut short")
    return readers


if __name__ == "__main__":
    began = time.perf_counter()
    kept = read_files(sys.argv[1], sys.argv[2:])  # freeing the memory is not part of the read
    print(time.perf_counter() - began, flush=True)

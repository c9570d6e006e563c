"""Reserves host address space and remaps its pages, for mapped weights and the CPU's KV pool."""

import ctypes
import gc
import mmap
import os
from collections.abc import Callable

_HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


class Region:
    """Address space that reads as zeros, and costs nothing until it is written."""

    def __init__(self, size: int, *, huge_pages: bool = False) -> None:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        padding = -start % _HUGE_PAGE  # so that a file's own huge pages can be mapped whole
        self._address, self.memory = start + padding, memoryview(mapping)[padding:]
        # Huge pages fill more slowly on a virtual machine, and in a KV pool the first token would
        # take 2 MB in every layer.
        _advise(start, len(mapping), mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)

    def offer_to_system(self) -> None:
        """Let the kernel take the pages if it needs them. Their contents are then undefined."""
        _advise(self._address, len(self.memory) - len(self.memory) % mmap.PAGESIZE, mmap.MADV_FREE)

    def map_file(self, descriptor: int, start: int, stop: int) -> None:
        """Map a byte range of a file at the same offsets in this region."""
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        _libc("mmap", self._address + start, stop - start, mmap.PROT_READ, flags, descriptor, start)

    def replace(self, start: int, stop: int, fill: Callable[[memoryview], None]) -> None:
        """Atomically replace a byte range with private huge pages that `fill` has written.

        Other threads may read the range meanwhile. Writing to a private mapping of the file would
        not work, because truncating the file drops even the pages that were copied.
        """
        target, size = self._address + start, stop - start
        fresh = _allocate_like(target, size)
        try:
            _advise(fresh, size, mmap.MADV_HUGEPAGE)
            fill(memoryview((ctypes.c_char * size).from_address(fresh)).cast("B"))
            _libc("mremap", fresh, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, target)
        except BaseException:
            _libc("munmap", fresh, size)
            raise


def release_host_memory() -> None:
    """Return freed memory to the system, which glibc does not do by itself."""
    gc.collect()  # a runner and its graphs refer to each other
    _libc("malloc_trim", 0)


def _allocate_like(target: int, size: int) -> int:
    """Allocate at the same offset in a huge page as `target`, so that huge pages move whole."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = _libc("mmap", 0, size + _HUGE_PAGE, access, flags, -1, 0)
    padding = (target - start) % _HUGE_PAGE
    if padding:
        _libc("munmap", start, padding)
    _libc("munmap", start + padding + size, _HUGE_PAGE - padding)
    return start + padding


def _advise(address: int, size: int, advice: int) -> None:
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        _libc("madvise", address, size, advice)


def _libc(name: str, *arguments: int) -> int:
    """Call libc directly, because Python's `mmap` cannot choose an address."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    result: int = function(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result

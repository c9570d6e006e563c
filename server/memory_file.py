"""Creates files that exist only in memory."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create_memory_file(name: str) -> int:
    """Return a new file's descriptor. This calls libc, as conda's Python has no `memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor

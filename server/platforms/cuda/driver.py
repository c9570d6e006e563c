"""The few calls that we make to the CUDA driver itself. This module does not import torch.

Triton launches a kernel through a Python extension that it builds with gcc. Calling the driver
instead needs no compiler in a pod, and takes less of the host's time.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache

from server.platforms.cuda.kernel_cache import Binary

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
# CUlaunchConfig: the grid, the block, the shared bytes, the stream, and no attributes.
_CONFIG = "=7I4xQ16x"
_SLOT = 8  # the bytes that are reserved for each of a kernel's parameters
_FORMATS = {"i32": "i4x", "fp32": "f4x"}  # any other parameter is a pointer
# Triton appends pointers to scratch memory, which our kernels do not use. How many depends on its
# version, and the driver reads only as many as the kernel has.
_NULL_POINTERS = 4


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        message = c_char_p(b"unknown error")
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error while {action}: {(message.value or b'').decode()}")


def create_context(gpu: int) -> None:
    """Create the context that torch will use. Ignore errors, since torch reports them later."""
    try:
        library, device = _library(), c_int()
    except OSError:
        return
    if not library.cuInit(0) and not library.cuDeviceGet(byref(device), gpu):
        library.cuDevicePrimaryCtxRetain(byref(c_void_p()), device)


class Function:
    """A compiled kernel, loaded into the calling thread's context."""

    def __init__(self, binary: Binary, parameter_types: Sequence[str]) -> None:
        library, module, self._handle = _library(), c_void_p(), c_void_p()
        self._name, self._threads, self._shared = binary.name, binary.threads, binary.shared_bytes
        action = f"loading {binary.name}"
        _check(library.cuModuleLoadData(byref(module), binary.cubin), action)
        name = binary.name.encode()
        _check(library.cuModuleGetFunction(byref(self._handle), module, name), action)
        limit = _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes
        _check(library.cuFuncSetAttribute(self._handle, *limit), action)

        # One buffer holds the CUlaunchConfig, and then the value of each parameter.
        layout = _CONFIG + "".join(_FORMATS.get(kind, "Q") for kind in parameter_types)
        self._launch, self._pack = library.cuLaunchKernelEx, struct.Struct(layout).pack_into
        size = struct.calcsize(layout) + _SLOT * _NULL_POINTERS
        self._buffer = (ctypes.c_uint64 * (size // _SLOT))()
        start = ctypes.addressof(self._buffer)
        slots = range(start + struct.calcsize(_CONFIG), start + size, _SLOT)
        self._parameters = (c_void_p * len(slots))(*slots)
        self._lock = threading.Lock()  # ctypes releases the GIL while the driver reads the buffer

    def launch(self, grid: tuple[int, ...], values: Sequence[float], stream: int) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        with self._lock:
            self._pack(self._buffer, 0, x, y, z, self._threads, 1, 1, self._shared, stream, *values)
            status = self._launch(self._buffer, self._handle, self._parameters, None)
        if status:
            _check(status, f"launching {self._name}")

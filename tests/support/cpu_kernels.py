"""The build of the C kernels that is under test, and awkward inputs for it."""

import os
from pathlib import Path

import torch

from server.platforms.cpu import library
from server.platforms.cpu.kernels import NativeKernels
from server.platforms.cpu.packed import NativePackedKernels
from tests.support.buffers import WithTensors

KERNELS_FOLDER = Path(os.environ.get("KERNELS_UNDER_TEST", library.FOLDER))


def native_kernels(stream, dtype):
    return WithTensors(NativeKernels(stream, str(dtype).removeprefix("torch.")))


def native_packed_kernels(stream):
    return WithTensors(NativePackedKernels(stream))


def unaligned(values, dtype=torch.float32):
    """Copy values to an unaligned buffer that ends with them, so a sanitizer sees overruns."""
    memory = torch.empty(values.numel() + 1, dtype=dtype)
    return memory[1:].view(values.shape).copy_(values)

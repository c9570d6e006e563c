"""The build of the C kernels that is under test, and awkward inputs for it."""

import os
from pathlib import Path

import torch

from server.platforms.cpu import library

KERNELS_FOLDER = Path(os.environ.get("KERNELS_UNDER_TEST", library.FOLDER))


def unaligned(values, dtype=torch.float32):
    """Copy values to an unaligned buffer that ends with them, so a sanitizer sees overruns."""
    memory = torch.empty(values.numel() + 1, dtype=dtype)
    return memory[1:].view(values.shape).copy_(values)

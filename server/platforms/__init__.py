"""Everything that differs between devices. No code outside this package checks the device type."""

from server.platforms import cpu, cuda
from server.platforms.platform import Platform


def choose_platform(name: str) -> Platform:
    """Return the platform for a value of `--device`."""
    is_cuda = cuda.is_present() if name == "auto" else name == "cuda"
    return cuda.PLATFORM if is_cuda else cpu.PLATFORM

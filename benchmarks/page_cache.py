"""Evicting weights, and holding storage to a given speed."""

import ctypes
import mmap
import os
from contextlib import contextmanager
from pathlib import Path


def resident_fraction(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        pages = (ctypes.c_ubyte * -(-len(data) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(data)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(data)), pages):
            raise OSError(f"mincore failed for {path}")
    return 1 - bytes(pages).count(0) / len(pages)


def evict(paths):
    """Whether they really left the page cache; on tmpfs, or in a sandbox, they may not."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return all(resident_fraction(path) < 0.01 for path in paths)


@contextmanager
def throttled(folder, bytes_per_second):
    """Yields a function that moves its caller into a block-I/O cgroup of this run's own."""
    device = os.stat(folder).st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = ((block.parent if (block / "partition").exists() else block) / "dev").read_text().strip()
    v1 = Path("/sys/fs/cgroup/blkio")
    group = (v1 if v1.exists() else v1.parent) / f"launch-server-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        if v1.exists():
            (group / "blkio.throttle.read_bps_device").write_text(f"{disk} {bytes_per_second}")
        else:
            (group / "io.max").write_text(f"{disk} rbps={bytes_per_second}")
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        group.rmdir()

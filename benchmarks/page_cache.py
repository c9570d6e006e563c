"""Evicts files from the page cache, and throttles the disk, for the cold-start benchmarks."""

import ctypes
import mmap
import os
from contextlib import contextmanager
from pathlib import Path

LIBC = ctypes.CDLL(None)


def resident_fraction(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        pages = (ctypes.c_ubyte * -(-len(data) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(data)))
        if LIBC.mincore(address, ctypes.c_size_t(len(data)), pages):
            raise OSError(f"mincore failed for {path}")
    return 1 - bytes(pages).count(0) / len(pages)


def evict(paths):
    """Evict the files. Return False if any stayed cached, as one on tmpfs or in use does."""
    cached = [path for path in paths if os.path.getsize(path) and resident_fraction(path)]
    for path in cached:
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # a dirty page cannot be evicted
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return all(resident_fraction(path) < 0.01 for path in cached)


@contextmanager
def throttled(folder, bytes_per_second):
    """Create a cgroup that throttles reads, and yield a function that moves its caller into it."""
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

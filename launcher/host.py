"""The clock, cores and memory of this machine or container.

The start uses this before it spawns the ranks, so it imports little.
"""

import math
import os
import time
from collections.abc import Iterator

RUNTIME_BYTES = 400 << 20  # what a rank and its share of the front take, beyond weights and pools


def now() -> float:
    """Return the seconds since boot, which is also the clock of `process_start`."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def process_start() -> float:
    ticks = int(_read("/proc/self/stat").rpartition(")")[2].split()[19])
    return min(now(), ticks / os.sysconf("SC_CLK_TCK"))


def process_state(pid: int) -> str:
    """Return the kernel's letter for a process: T is stopped, and D is waiting on a device."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].strip()[:1]


def resident_bytes(pid: int) -> int:
    """Return a process's resident memory, with its mapped files, or 0 if it has ended."""
    _, pages, *_ = (_read(f"/proc/{pid}/statm") or "0 0").split()
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def usable_cores(root: str = "") -> int:
    """Count the physical cores that we may use, up to the CPU quota: more would be throttled."""
    siblings = root + "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for folder in _cgroups("cpu", root):
        if quota := _cpu_quota(folder):
            cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


class CpuThrottling:
    """A reading of the counters of the tightest CPU quota, or the difference between two."""

    def __init__(self, cores: float = 0, stopped: float = 0, periods: float = 0) -> None:
        """`stopped` is summed over the CPUs. `periods` is the length of the throttled periods."""
        self.cores, self._stopped, self._periods = cores, stopped, periods

    @property
    def seconds(self) -> float:
        return max(0, min(self._stopped, self._periods))

    def since(self, before: "CpuThrottling") -> "CpuThrottling":
        stopped, periods = self._stopped - before._stopped, self._periods - before._periods
        return CpuThrottling(self.cores, stopped, periods)


def cpu_throttling(root: str = "") -> CpuThrottling:
    tightest = CpuThrottling()
    for folder in _cgroups("cpu", root):
        if quota := _cpu_quota(folder):
            cores, stat = quota[0] / quota[1], _table(f"{folder}/cpu.stat")
            stopped = stat.get("throttled_usec", 0) / 1e6 or stat.get("throttled_time", 0) / 1e9
            if not tightest.cores or cores <= tightest.cores:
                tightest = CpuThrottling(
                    cores, stopped, stat.get("nr_throttled", 0) * quota[1] / 1e6
                )
    return tightest


def disk_bytes_read(pid: int) -> int:
    return _table(f"/proc/{pid}/io").get("read_bytes:", 0)


def available_memory(root: str = "") -> int:
    """Return the free bytes. Clean page cache counts as free, also under a cgroup's limit."""
    available = _table(root + "/proc/meminfo")["MemAvailable:"] * 1024
    for folder in _cgroups("memory", root):
        limit = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
        used = _read(f"{folder}/memory.current") or _read(f"{folder}/memory.usage_in_bytes")
        if limit.isdigit() and used:
            stat = _table(f"{folder}/memory.stat")
            cache = sum(
                stat.get(f"total_{kind}", stat.get(kind, 0))
                for kind in ("active_file", "inactive_file")
            )
            dirty = stat.get("total_dirty", stat.get("file_dirty", 0))
            available = min(available, int(limit) - int(used) + cache - dirty)
    return available


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{1 if count < 100 * size else 0}f} {unit}"
    return f"{count:.0f} B"


def _cpu_quota(folder: str) -> tuple[int, int] | None:
    """Return a cgroup's quota and its period, in microseconds."""
    v1 = _read(f"{folder}/cpu.cfs_quota_us") + " " + _read(f"{folder}/cpu.cfs_period_us")
    match (_read(f"{folder}/cpu.max") or v1).split():
        case [quota, period] if quota.isdigit():
            return int(quota), int(period)
    return None


def _cgroups(controller: str, root: str) -> Iterator[str]:
    """Yield the folders of our cgroup and its ancestors, in cgroup v1 and v2."""
    for line in _read(root + "/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup/{controller if controllers else ''}"
            parts = path.strip("/").split("/")
            for depth in range(len(parts) + 1):
                yield os.path.join(mount, *parts[:depth])


def _table(path: str) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, _read(path).splitlines())}


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""

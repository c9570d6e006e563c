import os

import pytest

from launcher import host
from launcher.caches import cache_variables
from server.platforms import choose_platform

COMPILERS = choose_platform("cuda").cache_variables
GB = 1 << 30
CGROUPS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/box/memory.current": "1",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 8 * GB,
        "sys/fs/cgroup/pod/memory.current": 7 * GB,
        "sys/fs/cgroup/pod/memory.stat": f"active_file 9\ninactive_file {4 * GB}\nfile_dirty 9",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    },
    "v1, mounted at the container's own group": {
        "proc/self/cgroup": "4:memory:/docker/box\n2:cpu,cpuacct:/docker/box",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 7 * GB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {4 * GB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 350000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_limits_follow_the_cgroup_with_clean_cache_as_free(version, tmp_path, monkeypatch):
    for name, content in (CGROUPS[version] | {"proc/meminfo": "MemAvailable: 99000000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert host.available_memory(str(tmp_path)) == 5 * GB
    assert host.usable_cores(str(tmp_path)) == 3


def test_one_directory_holds_every_cache_but_those_that_the_user_placed(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("CUDA_CACHE_PATH", "/theirs")
    variables, warnings = cache_variables(str(tmp_path), compilers=COMPILERS, warming=False)
    assert not warnings
    assert variables == {
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
    }


def test_kernels_in_a_read_only_cache_are_still_found(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    variables, (warning,) = cache_variables(str(tmp_path), compilers=COMPILERS, warming=False)
    assert "Cannot write" in warning
    assert variables["TRITON_CACHE_DIR"] == str(tmp_path / "triton")

"""A slow load names what it waited for. The real causes are made here, in cgroups and proxies."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from launcher import host
from launcher.tasks.bottleneck import Counters, find_bottleneck
from launcher.tasks.timeline import Deadline, Operation, Span, Timeline
from tests.support.models import save_model, tiny_model
from tests.support.nodes import Group, wait_for_phase
from tests.support.process import COMMAND, ServerProcess, wait_for
from tests.support.proxy import Answer
from tests.support.remote import HEADER, WEIGHTS
from tests.support.serving import ADMIN_FLAGS, metric_value, update

GB = 10**9
QUIET = Counters(0, 0, host.CpuThrottling(), 0, {})


def span(name, start, end, **progress):
    made = Span(name, Operation.START, "io", Deadline.OPERATION, [], "done", start, end)
    vars(made.progress).update(progress)
    return made


COMMIT = span("commit", 2, 10, done=GB)


@pytest.mark.parametrize(
    ("spans", "counters", "expected"),
    [
        ([span("download", 0, 10, done=GB, awaited_seconds=8)], {}, ("store", 8, 1e8)),
        ([span("download", 0, 5, done=GB)], {}, ("store", 5, 2e8)),
        ([span("download", 0, 10, done=GB, awaited_seconds=0.5)], {}, ("none", 0, None)),
        ([span("download", 0, 10, done=GB, cache_seconds=7)], {}, ("disk", 7, 1e8)),
        ([span("resolve", 0, 9)], {"retries": 7, "backoff_seconds": 8}, ("store", 8, None)),
        ([span("resolve", 0, 0.1)], {"retries": 7, "backoff_seconds": 8}, ("none", 0, None)),
        ([span("prefetch", 0, 10, done=GB)], {}, ("disk", 8, 1e8)),
        ([span("prefetch", 0, 10, done=GB, idle_seconds=9)], {}, ("none", 0, None)),
        ([span("prefetch", 0, 2, done=GB)], {}, ("none", 0, None)),
        ([], {"disk_bytes": GB}, ("disk", 8, 1.25e8)),
        ([], {"cpu": host.CpuThrottling(0.5, 12, 6)}, ("cpu_quota", 6, None)),
        ([], {"cpu": host.CpuThrottling(2, 0.3, 9)}, ("none", 0, None)),
        ([span("capture", 0, 9, compiled_kernels=4, compile_seconds=7)], {}, ("compile", 7, None)),
        ([span("download", 0, 4)], {"node_waits": {"node 1": 9}}, ("node", 9, None)),
    ],
)
def test_the_longest_measured_wait_is_named(spans, counters, expected):
    report = find_bottleneck("start", [*spans, COMMIT], QUIET._replace(**counters), began=0, now=10)
    assert (report["kind"], report["seconds"], report["bytes_per_second"]) == expected
    assert (report["advice"] is None) == (report["kind"] == "none")


def test_mapped_weights_wait_for_the_disk_in_verify():
    spans = [span("prefetch", 0, 10, done=GB), span("commit", 2, 2.01), span("verify", 2.01, 10)]
    report = find_bottleneck("start", spans, QUIET, began=0, now=10)
    assert (report["kind"], report["seconds"]) == ("disk", 8)


@pytest.mark.parametrize(("awaited", "first"), [(6, "download"), (1, "allocate")])
def test_a_download_is_on_the_critical_path_only_if_commit_waited_for_it(awaited, first):
    timeline, allocate = Timeline(), span("allocate", 1, 2)
    download = span("download", 0, 9, awaited_seconds=awaited)
    commit = span("commit", 2, 10, source=download.progress)
    commit.dependencies.append(allocate)
    for each in (allocate, download, commit):
        timeline.add(each)
    assert [each.name for each in timeline.critical_path()] == [first, "commit"]


def test_throttling_is_read_from_the_tightest_quota_of_cgroup_v2(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        "sys/fs/cgroup/pod/cpu.stat": "nr_periods 90\nnr_throttled 80\nthrottled_usec 4000000",
        "sys/fs/cgroup/pod/container/cpu.max": "400000 100000",
        "sys/fs/cgroup/pod/container/cpu.stat": "nr_periods 90\nnr_throttled 0\nthrottled_usec 0",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    throttling = host.cpu_throttling(str(tmp_path))
    assert (throttling.cores, throttling.seconds) == (0.5, 4)


def bottleneck(server):
    return (server.startup() or {}).get("bottleneck") or {}


def assert_named(server, kind):
    """Return the final report, which the log must repeat."""
    report = bottleneck(server.wait_ready())
    assert report["kind"] == kind, server.log
    wait_for(lambda: f"{report['detail']} {report['advice']}" in server.log, 5)
    return report


def test_a_store_is_named_during_a_start_after_it_and_for_an_update(bucket, tiny_folder):
    url, proxy = bucket.upload(tiny_folder), bucket.proxy
    proxy.take_fault = lambda path: (
        Answer(503) if WEIGHTS in path and len(proxy.weight_spans()) > 1 else None
    )
    with ServerProcess(url, *ADMIN_FLAGS, "--log-format", "json") as server:
        wait_for(lambda: bottleneck(server).get("kind") == "store")
        wait_for_phase(server, "commit", "running")
        wait_for(lambda: bottleneck(server)["seconds"] > 2)
        assert server.startup()["state"] == "starting"
        del proxy.take_fault
        report, retries = assert_named(server, "store"), len(proxy.weight_spans()) - 2
        assert "rate limits" in report["advice"] and f"failed {retries} " in report["detail"]
        assert metric_value(server, "download_retries_total") == retries
        lines = [json.loads(line) for line in server.log.splitlines()]
        messages = [line["message"] for line in lines]
        assert sum(message.startswith("Download retries:") for message in messages) == 1
        assert any("(#): resolve, download, commit, verify" in message for message in messages)

        size = (tiny_folder / WEIGHTS).stat().st_size
        proxy.bytes_per_second = (size + HEADER) / 2.5
        assert update(server, url).json()["success"]
        report = assert_named(server, "store")
        assert report["operation"] == "update" and "failed" not in report["detail"]
        assert 0 < report["bytes_per_second"] <= 1.1 * proxy.bytes_per_second


@contextmanager
def cgroup(controller, limits):
    """Yield a command that runs in a new cgroup of version 1."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = Path(f"/sys/fs/cgroup/{controller}{own.get(controller)}")
    if not os.access(parent, os.W_OK):
        pytest.skip(f"This needs a writable {controller} controller of cgroup v1.")
    (folder := parent / f"launch-server-test-{os.getpid()}").mkdir()
    try:
        for name, value in limits.items():
            (folder / f"{controller}.{name}").write_text(str(value))
        yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh", *COMMAND]
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.mark.exhaustive
def test_a_cpu_quota_is_named(tiny_folder):
    with (
        cgroup("cpu", {"cfs_quota_us": 15_000}) as command,
        ServerProcess(tiny_folder, command=command) as server,
    ):
        assert "0.15 cores" in assert_named(server, "cpu_quota")["detail"]


@pytest.fixture(scope="module")
def larger_folder(tmp_path_factory):
    model = tiny_model(hidden_size=512, intermediate_size=2560, num_hidden_layers=4)
    return save_model(model, tmp_path_factory.mktemp("larger"))


def disk_limit(folder, rate):
    device = folder.stat().st_dev
    return f"{os.major(device)}:{os.minor(device)} {rate}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["serial", "overlap", "stream"])
def test_a_slow_disk_is_named(larger_folder, mode):
    with (larger_folder / WEIGHTS).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    limits = {"throttle.read_bps_device": disk_limit(larger_folder, 10_000_000)}
    with (
        cgroup("blkio", limits) as command,
        ServerProcess(larger_folder, "--startup-weight-load-mode", mode, command=command) as server,
    ):
        assert 5e6 < assert_named(server, "disk")["bytes_per_second"] < 15e6


@pytest.mark.exhaustive
def test_a_slow_disk_under_the_cache_is_not_blamed_on_the_store(bucket, larger_folder, tmp_path):
    url = bucket.upload(larger_folder)
    limits = {"throttle.write_bps_device": disk_limit(tmp_path, 8_000_000)}
    with (
        cgroup("blkio", limits) as command,
        ServerProcess(url, "--download-dir", tmp_path, command=command) as server,
    ):
        assert "--download-dir on a faster disk" in assert_named(server, "disk")["advice"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("late", [0, 1])
def test_a_late_node_is_named(tiny_folder, late):
    with Group() as group:
        early = group.start(1 - late, tiny_folder)
        wait_for(lambda: bottleneck(early).get("kind") == "node")
        time.sleep(3)
        group.start(late, tiny_folder)
        assert f"waited for node {late}" in assert_named(early, "node")["detail"]

"""The thread pool, and the graphs that it replays."""

import os
import time

import psutil
import pytest
import torch

from server.errors import LaunchError
from server.platforms.cpu.library import load_library
from server.platforms.cpu.stream import Stream
from tests.support import engine
from tests.support.buffers import to_buffers
from tests.support.cpu_kernels import native_kernels
from tests.support.process import wait_for

CORES = len(os.sched_getaffinity(0))


@pytest.fixture
def stream():
    return Stream(load_library(), 4)


def chain(stream, x, weights):
    kernels = native_kernels(stream, torch.float32)
    for weight in weights:
        x = kernels.silu_mul(kernels.matmul(x, [weight], None))
    return x


def test_a_graph_reads_its_addresses_at_replay_and_runs_only_the_rows_in_use(stream):
    x, weights = torch.zeros(8, 48), [torch.zeros(96, 48) for _ in range(5)]
    graph = stream.record(lambda: chain(stream, x, weights))
    assert graph.addresses == {tensor.data_ptr() for tensor in (x, *weights)}
    for tensor in (x, *weights):
        tensor.normal_(0, 0.2)
    assert torch.equal(graph.replay(8), chain(stream, x, weights))
    x.normal_()
    for _ in range(200):
        assert torch.equal(graph.replay(3), chain(stream, x[:3], weights))
    single = stream.record(lambda: native_kernels(stream, torch.float32).silu_mul(x))
    whole = single.replay(8).fill_(torch.nan)
    single.replay(3)
    assert whole.isnan().any(1).tolist() == [False] * 3 + [True] * 5


def test_a_graph_reuses_memory_only_once_every_view_of_it_has_died(stream):
    def step():
        kept = stream.empty(4, 4)[1:]
        addresses.extend(stream.empty(4, 4).data_ptr() for _ in range(3))
        return kept

    addresses = []
    kept = stream.record(step).replay(3)
    assert len(set(addresses)) == 1
    assert kept.data_ptr() - 4 * kept.storage_offset() != addresses[0]


def test_host_work_runs_in_its_place_at_each_replay(stream):
    def step():
        y = chain(stream, x, weights)
        stream.on_host(lambda rows: y[:rows].neg_(), len(y), to_buffers(y))
        return chain(stream, y, weights)

    x, weights = torch.randn(4, 48), [torch.randn(96, 48)]
    assert torch.equal(stream.record(step).replay(2), step()[:2])


def test_idle_threads_sleep_and_end_with_their_stream():
    def threads():
        return {
            thread.id: thread.user_time + thread.system_time
            for thread in psutil.Process().threads()
        }

    others, stream = threads().keys(), Stream(load_library(), 4)
    chain(stream, torch.randn(4, 48), [torch.randn(960, 48)])
    ours = threads().keys() - others
    assert len(ours) == 3
    time.sleep(0.2)
    assert sum(threads()[thread] for thread in ours) < 0.05
    del stream
    wait_for(lambda: not ours & threads().keys(), 10)


@pytest.mark.parametrize(
    ("asked", "expected"), [(str(CORES + 1), CORES + 1), ("", CORES), ("0", CORES), ("4,2", 4)]
)
def test_omp_num_threads_sizes_the_pool(monkeypatch, asked, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    others = {thread.id for thread in psutil.Process().threads()}
    device = engine.cpu()
    assert len({thread.id for thread in psutil.Process().threads()} - others) == expected - 1
    assert device.notes[0].endswith(f"threads: {expected}")


@pytest.mark.parametrize("kernel", ["silu_mul", "added_since"])
def test_a_library_built_from_other_sources_is_refused(stream, kernel):
    with pytest.raises(LaunchError, match="built from other sources"):
        stream.launch(kernel, 1, None)

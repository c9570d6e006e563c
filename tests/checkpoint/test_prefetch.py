import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from benchmarks.page_cache import resident_fraction
from launcher.checkpoint import prefetch as prefetching
from launcher.checkpoint.prefetch import planned_ranges
from launcher.tasks.progress import CancelledWorkError, Progress
from server.errors import LaunchError
from tests.support.editing import (
    EMBED,
    HEAD,
    add_mtp_layers,
    edit_config,
    edit_tensors,
    to_fp8,
    to_pickle,
)
from tests.support.process import wait_for

MIB = 1 << 20


@pytest.fixture
def reads(monkeypatch):
    """Each range that prefetch reads, as start and stop."""
    reads, send = [], prefetching._Reader.send

    def record(reader, ranges):
        reads.extend((start, stop) for _, start, stop in ranges)
        send(reader, ranges)

    monkeypatch.setattr(prefetching._Reader, "send", record)
    return reads


def run(snapshot, progress=None, *, threads=4, window=1 << 40, consumed=lambda: 0):
    progress = progress or Progress()
    snapshot.weights.prefetch(progress, threads=threads, window=window, consumed=consumed)
    return progress


def reader_process():
    (reader,) = (c for c in psutil.Process().children() if "-S" in c.cmdline())
    return reader


def read_by_children():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * 512


def nbytes(reads):
    return sum(stop - start for start, stop in reads)


@pytest.mark.parametrize("tp_size", [1, 4])
def test_small_tensors_make_one_read_for_all_ranks(tiny_folder, tiny, resolve, reads, tp_size):
    progress = run(resolve(tiny_folder, tp_size=tp_size))
    assert len(reads) == 1
    assert nbytes(reads) == progress.done == progress.total == tiny.num_parameters() * 4


def test_draft_layers_are_never_read(folder, tiny, resolve, reads):
    add_mtp_layers(folder, size=256)
    run(resolve(folder))
    assert nbytes(reads) == tiny.num_parameters() * 4


def test_scales_are_read_with_their_weights(folder, resolve):
    to_fp8(folder, "fp8", "channel")
    assert len(planned_ranges(resolve(folder).weights.plan)) == 21 + 14


def test_a_pickle_is_read_whole_until_it_is_described(folder, resolve, reads):
    size = to_pickle(folder).stat().st_size
    run(resolve(folder))
    assert reads == [(0, size)]


def test_reads_follow_the_order_of_use(tiny_folder, resolve, reads, monkeypatch):
    monkeypatch.setattr(prefetching, "BATCH_BYTES", 256)
    snapshot = resolve(tiny_folder)
    run(snapshot, threads=1)
    wanted = [range(start, stop, 256) for _, start, stop in planned_ranges(snapshot.weights.plan)]
    assert [start for start, _ in reads] == [start for starts in wanted for start in starts]


def test_what_commit_has_passed_is_skipped(tiny_folder, resolve, reads):
    progress = run(resolve(tiny_folder), consumed=lambda: 1 << 30)
    assert (reads, progress.done) == ([], progress.total)


def test_a_checkpoint_twice_the_window_is_read_once_and_never_too_early(folder, resolve, reads):
    edit_config(folder, vocab_size=1 << 17)
    with edit_tensors(folder) as tensors:
        tensors[EMBED], tensors[HEAD] = torch.zeros(1 << 17, 64), torch.zeros(1 << 17, 64)
    snapshot, window, consumed = resolve(folder), 32 * MIB, 0
    with open(snapshot.weights.files[0].path, "rb") as file:
        os.fsync(file.fileno())
    snapshot.weights.drop_cache()
    before, progress = read_by_children(), Progress()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(run, snapshot, progress, window=window, consumed=lambda: consumed)
        while not done.done():
            limit = consumed + window
            wait_for(lambda limit=limit: done.done() or progress.done >= limit)
            assert nbytes(reads) <= limit + MIB // 64  # gaps of under a page are read too
            consumed += 16 * MIB
        done.result()
    assert progress.total <= nbytes(reads) < progress.total * 1.01
    assert read_by_children() - before < progress.total * 1.1
    assert resident_fraction(snapshot.weights.files[0].path) > 0.99


def test_waiting_at_the_window_can_be_cancelled(tiny_folder, resolve, reads):
    progress = Progress()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(run, resolve(tiny_folder), progress, window=8192)
        wait_for(lambda: progress.done)
        reader = reader_process()
        progress.cancelled.set()
        assert isinstance(done.exception(), CancelledWorkError)
    assert nbytes(reads) == 8192
    assert not reader.is_running()


def test_a_killed_reader_is_an_error(tiny_folder, resolve):
    progress = Progress()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(run, resolve(tiny_folder), progress, window=8192)
        wait_for(lambda: progress.done)
        reader_process().kill()
        assert "was killed" in str(done.exception())


def test_a_stalled_reader_ends_when_its_front_has_gone(tmp_path):
    os.mkfifo(tmp_path / "stalled")
    with closing(prefetching._Reader(1)) as reader:
        reader.send([(str(tmp_path / "stalled"), 0, 1)])
        reader.requests.close()
        assert reader.replies.read() == b""


def test_a_stopped_reader_is_killed_even_if_its_pipe_is_full(tiny_folder):
    path = str(tiny_folder / "model.safetensors")
    with closing(prefetching._Reader(1)) as reader:
        (process := reader_process()).suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        reader.send([(path, n, n + 1) for n in range(20_000)])
        with pytest.raises(LaunchError, match="was stopped"):
            reader.count_done()
    assert not process.is_running()


def test_a_request_that_is_longer_than_the_pipe_arrives_whole(tiny_folder):
    with closing(prefetching._Reader(1)) as reader:
        reader.send([(str(tiny_folder / "model.safetensors"), n, n + 1) for n in range(5000)])
        wait_for(reader.count_done)


def test_a_silent_reader_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetching, "STALL_SECONDS", 0.1)
    os.mkfifo(tmp_path / "stalled")
    ranges = [prefetching.ByteRange(str(tmp_path / "stalled"), 0, 1)]
    with pytest.raises(LaunchError, match="read no batch"):
        prefetching.prefetch(ranges, Progress(), threads=1, window=1, consumed=int)


def test_a_file_that_shrank_is_an_error(folder, resolve):
    snapshot = resolve(folder)
    os.truncate(folder / "model.safetensors", 9999)
    with pytest.raises(LaunchError, match="has shrunk"):
        run(snapshot)

"""The order of the ranges, and the window that bounds their memory."""

import os
import random
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from launcher import host
from launcher.checkpoint.streaming.downloader import RangeDownloader
from launcher.checkpoint.streaming.ranges import merge_spans, sort_by_use, split_spans, taper
from launcher.tasks.progress import CancelledWorkError, Progress
from launcher.worker.weights.arriving import ArrivingReader
from launcher.worker.weights.commit import transfers
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader
from server.platforms.cpu.buffer import HostOps
from tests.support.process import wait_for
from tests.support.remote import WEIGHTS, fetched_bytes

OPS = HostOps()


@pytest.mark.parametrize("seed", range(20))
def test_ranges_tile_the_wanted_bytes_and_begin_with_the_first_used(seed):
    draw = random.Random(seed).randrange
    used = [(draw(3), (at := draw(1 << 30), at + 1 + draw(1 << 26))) for _ in range(30)]
    spans = {file: [span for each, span in used if each == file] for file in range(3)}
    ordered = sort_by_use(split_spans(spans, 16 << 20), used)
    chunks = taper(ordered, 16)
    for file, wanted in spans.items():
        own = [(chunk.start, chunk.stop) for chunk in chunks if chunk.file == file]
        assert merge_spans(own) == merge_spans(wanted)
        assert sum(b - a for a, b in own) == sum(b - a for a, b in merge_spans(wanted))
    assert ordered[0].start <= used[0][1][0] < ordered[0].stop
    assert chunks[-1].stop - chunks[-1].start <= 4 << 20


@dataclass
class Run:
    snapshot: object
    downloader: object
    progress: Progress
    download: Future

    def held(self):
        return os.stat(self.downloader.plan.staging_paths[0]).st_blocks * 512


@pytest.fixture
def run(bucket, folder, resolve, small_chunks):
    """A download for two ranks, with a window smaller than any range."""
    snapshot, progress = resolve(bucket.upload(folder), tp_size=2), Progress()
    stream = snapshot.weights.open_stream(readers=2, window=1)
    bucket.proxy.requests.clear()
    with ThreadPoolExecutor() as pool:
        download = pool.submit(stream.download, progress)
        yield Run(snapshot, stream.downloader.result(), progress, download)
        progress.cancelled.set()


def test_two_ranks_read_through_a_window_smaller_than_a_range(run, bucket, folder, resolve):
    plan, local = run.snapshot.weights.plan, Reader(OpenFiles(resolve(folder).weights.files), OPS)
    held = []

    def read(layout):
        reader = ArrivingReader(plan.files, run.downloader.plan, layout, OPS)

        def compare(transfer):
            shape = (transfer.height, *transfer.pieces[0].shape[1:])
            ours, theirs = (OPS.empty(shape, "float32") for _ in range(2))
            reader.read(transfer, ours)
            local.read(transfer, theirs)
            assert OPS.to_bytes(ours) == OPS.to_bytes(theirs)
            held.append(run.held())

        return len(list(reader.for_each(compare, list(transfers(layout)), 2, lambda: None)))

    wait_for(lambda: run.progress.idle_seconds > 0.1)  # which --startup-timeout counts
    first = run.downloader.plan.ranges[0]  # the only range that does not wait for a reader
    assert [request.span for request in bucket.proxy.requests] == [(first.start, first.stop)]
    with ThreadPoolExecutor() as ranks:
        assert sum(ranks.map(read, plan.ranks)) == len(held)
    run.download.result()
    size = (folder / WEIGHTS).stat().st_size
    assert fetched_bytes(bucket.proxy) == size
    assert 0 < max(held) < 0.8 * size


def test_a_rank_that_waits_can_be_cancelled(run):
    def cancel():
        raise CancelledWorkError

    plan = run.snapshot.weights.plan
    reader = ArrivingReader(plan.files, run.downloader.plan, plan.ranks[0], OPS)
    with pytest.raises(CancelledWorkError):
        list(reader.for_each(print, list(transfers(plan.ranks[0])), 2, cancel))


def test_a_late_poll_does_not_count_the_download_as_idle(bucket, folder, resolve, monkeypatch):
    """Otherwise the store's rate would be reported too high."""
    snapshot, progress = resolve(bucket.upload(folder)), Progress()
    poll, bucket.proxy.delay = RangeDownloader._poll, 1

    def poll_late(self, progress):
        wait_for(lambda: self._fetched_at)
        poll(self, progress)

    monkeypatch.setattr(RangeDownloader, "_poll", poll_late)
    began = host.now()
    snapshot.weights.open_stream(readers=0, window=0).download(progress)
    assert host.now() - began - progress.idle_seconds >= bucket.proxy.delay

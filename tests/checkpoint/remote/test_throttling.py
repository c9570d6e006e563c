"""All connections back off together. The requests are counted where they arrive, at the proxy."""

import logging
import time
from itertools import pairwise

import pytest

from launcher.checkpoint.sources import retry
from launcher.checkpoint.streaming import downloader
from launcher.tasks.retries import RETRIES
from server.errors import LaunchError
from tests.support.fake_hub import NAME
from tests.support.proxy import Answer, Proxy
from tests.support.remote import WEIGHTS, has_the_weights_of, stream


@pytest.fixture(params=["bucket", "hub"])
def source(request, folder, monkeypatch):
    """The model's name, and the proxy in front of it. Its weights are about 25 ranges."""
    monkeypatch.setattr(downloader, "RANGE_BYTES", 16 << 10)
    store = request.getfixturevalue(request.param)
    if request.param == "bucket":
        yield store.upload(folder), store.proxy
        return
    store.publish(folder)
    with Proxy(store.url) as proxy:
        monkeypatch.setenv("HF_ENDPOINT", proxy.url)
        yield NAME, proxy


def test_a_store_that_is_down_gets_one_request_after_each_pause(source, folder, resolve, caplog):
    name, proxy = source
    snapshot, refused = resolve(name), []

    def refuse_for_a_second(path):
        if not refused or time.monotonic() < refused[0] + 1:
            refused.append(time.monotonic())
            return Answer(503)
        return None

    RETRIES.log_summary()
    caplog.clear()
    proxy.take_fault, before = refuse_for_a_second, RETRIES.count
    with caplog.at_level(logging.INFO, "launcher"):
        assert has_the_weights_of(snapshot, stream(snapshot), folder)
        RETRIES.log_summary()
    # Alone, each of the 16 connections would try seven or eight times in that second.
    assert RETRIES.count - before == len(refused) <= 2 * downloader.CONNECTIONS
    first, summary = (each.message for each in caplog.records if each.name.startswith("launcher"))
    assert "HTTP 503" in first and summary.startswith(f"Download retries: {len(refused)}, ")


def test_a_load_that_gave_up_leaves_the_next_its_full_patience(
    source, folder, resolve, monkeypatch
):
    name, proxy = source
    monkeypatch.setattr(downloader, "CONNECTIONS", 1)
    snapshot = resolve(name)
    monkeypatch.setattr(retry, "PATIENCE", 0.2)
    proxy.fail(WEIGHTS, *[Answer(503)] * 99)
    with pytest.raises(LaunchError, match="HTTP 503"):
        stream(snapshot)
    del proxy.faults[1:]
    assert has_the_weights_of(snapshot, stream(snapshot), folder)


def test_a_listing_waits_for_a_throttling_store_unless_a_copy_is_cached(
    bucket, folder, resolve, tmp_path
):
    url, cache = bucket.upload(folder), str(tmp_path / "cache")
    bucket.proxy.fail("list-type", *[Answer(503)] * 6)
    stream(resolve(url, download_dir=cache))
    times = [each.time for each in bucket.proxy.requests[:7]]
    assert all(b - a >= retry.FIRST_WAIT * 2**n / 2 for n, (a, b) in enumerate(pairwise(times)))
    bucket.proxy.fail("list-type", *[Answer(503)] * 6)
    assert not resolve(url, download_dir=cache).weights.missing_bytes
    assert len(bucket.proxy.faults) == 1


def test_successes_bring_the_connections_back():
    throttle = retry.Throttle()
    for _ in range(4):
        throttle.acquire()
    for _ in range(4):
        throttle.back_off(time.monotonic(), 0)
        throttle.release(has_succeeded=False)
    for _ in range(3):
        throttle.acquire()
        throttle.release(has_succeeded=True)
    for _ in range(4):
        throttle.acquire()
    assert throttle._running == throttle._limit == 4

"""The cache of objects in --download-dir."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from launcher.checkpoint import resolve as resolving
from launcher.checkpoint.sources import integrity
from launcher.checkpoint.sources.bucket import cache, store
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.layers.parameters import Piece
from tests.support.editing import add_mtp_layers, flip_last_byte, shard, zero_after
from tests.support.int4 import Scheme, to_int4
from tests.support.process import wait_for
from tests.support.remote import WEIGHTS, fetched_bytes, has_the_weights_of, stream


@pytest.fixture
def root(tmp_path):
    return tmp_path / "downloads"


@pytest.fixture
def cached(resolve, root):
    return partial(resolve, download_dir=root)


def test_a_launcher_does_not_take_its_own_threads_for_another(
    bucket, folder, cached, monkeypatch, caplog
):
    monkeypatch.setattr(cache.ObjectCache, "_make_room", lambda *_: time.sleep(0.15))
    with caplog.at_level(logging.INFO, "launcher"):
        cached(bucket.upload(folder))
    assert "another process" not in caplog.text


def test_the_next_start_needs_only_the_listing_or_nothing(
    bucket, folder, cached, monkeypatch, caplog
):
    monkeypatch.setattr(store, "LISTING_RETRIES", 0)
    add_mtp_layers(folder)
    (first := cached(url := bucket.upload(folder))).load_tokenizer()
    downloader = stream(first)
    bucket.proxy.requests.clear()
    (second := cached(url)).load_tokenizer()
    assert (second.weights.missing_bytes, second.weights.files) == (0, first.weights.files)
    assert has_the_weights_of(second, downloader, folder)
    assert ["list-type" in each.path for each in bucket.proxy.requests] == [True]
    assert cached(
        url, verify_checksums=True
    ).weights.missing_bytes  # that needs the skipped tensors too
    bucket.proxy.close()
    assert cached(url).weights.files == first.weights.files
    assert "Using the cached copy" in caplog.text


def test_only_a_replaced_shard_is_fetched_again(bucket, folder, cached):
    kept, changed = shard(folder)
    stream(cached(bucket.upload(folder)))
    flip_last_byte(folder / changed)
    bucket.proxy.requests.clear()
    snapshot = cached(bucket.upload(folder))
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert kept not in dict(bucket.proxy.weight_spans())


def test_launchers_that_start_together_fetch_once(bucket, folder, cached):
    shards = shard(folder)
    url = bucket.upload(folder)
    checkpoints = [cached(url) for _ in range(4)]
    bucket.proxy.requests.clear()
    bucket.proxy.delay, bucket.proxy.bytes_per_second = 0.05, 2e6
    with ThreadPoolExecutor() as pool:
        downloaders = list(pool.map(stream, checkpoints))
    assert all(map(partial(has_the_weights_of, folder=folder), checkpoints, downloaders))
    assert fetched_bytes(bucket.proxy) == sum((folder / name).stat().st_size for name in shards)


def test_a_broken_download_leaves_nothing_and_a_killed_one_is_cleared(bucket, folder, cached, root):
    snapshot = cached(bucket.upload(folder))
    bucket.proxy.holds = lambda request: True
    with ThreadPoolExecutor() as pool:
        download = pool.submit(snapshot.weights.download, progress := Progress())
        (leftover,) = wait_for(lambda: list(root.rglob("*.partial")))
        progress.cancelled.set()
        assert download.exception()
    assert not leftover.exists()
    leftover.write_bytes(b"a killed launcher's")
    leftover.with_stem("another").write_bytes(b"a killed launcher's")
    bucket.proxy.holds = lambda request: False
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert list(root.rglob("*.partial")) == []


def test_the_least_recently_used_make_room(bucket, folder, cached, root, monkeypatch, caplog):
    limit = 3 * (folder / WEIGHTS).stat().st_size  # two models, with their headers
    limited = partial(cached, object_cache_gb=limit / 2**30)
    a, b, c = (bucket.upload(folder, prefix) for prefix in "abc")
    stream(limited(a))
    stream(evicted := limited(b))
    downloader = stream(crowded := limited(c))  # the others may be starting
    assert crowded.weights.missing_bytes
    assert has_the_weights_of(crowded, downloader, folder)
    assert "--object-cache-gb" in caplog.text
    limited(a)
    monkeypatch.setattr(cache, "GRACE_SECONDS", 0)
    stream(crowded)
    assert sum(path.stat().st_size for path in root.rglob("*.object")) <= limit
    assert [os.path.exists(each.weights.files[0].path) for each in (evicted, crowded)] == [
        False,
        True,
    ]
    assert not limited(a).weights.missing_bytes
    evicted.check_unchanged()  # as before a resume, which fetches it again
    assert evicted.weights.missing_bytes


def test_a_cache_that_cannot_be_written_fails_only_a_job(bucket, folder, resolve, caplog):
    url, unwritable = bucket.upload(folder), folder / "config.json" / "cache"
    snapshot = resolve(url, download_dir=unwritable)
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert "The next start will fetch again" in caplog.text
    with pytest.raises(LaunchError, match="cannot be saved in"):
        resolve(url, download_dir=unwritable, refresh=True)
    with pytest.raises(LaunchError, match="needs a --download-dir"):
        resolve(url, refresh=True)


def test_an_update_needs_the_store_and_spares_the_old_version(bucket, folder, cached, monkeypatch):
    monkeypatch.setattr(store, "LISTING_RETRIES", 0)
    stream(old := cached(url := bucket.upload(folder)))
    flip_last_byte(folder / WEIGHTS)
    stream(new := cached(bucket.upload(folder), is_update=True))
    bucket.proxy.close()
    with pytest.raises(LaunchError, match="cannot be fetched"):
        cached(url, is_update=True)
    old.check_unchanged()  # as before a restore
    assert resolving.resolve(new.options).fingerprint == new.fingerprint != old.fingerprint


def test_an_update_does_not_evict_the_version_that_serves(bucket, folder, cached):
    limited = partial(cached, object_cache_gb=1.9 * (folder / WEIGHTS).stat().st_size / 2**30)
    stream(old := limited(bucket.upload(folder)))
    path = Path(old.weights.files[0].path)
    os.utime(path, ns=(0, path.stat().st_mtime_ns))
    old.weights.keep_cached()
    flip_last_byte(folder / WEIGHTS)
    stream(limited(bucket.upload(folder), is_update=True))
    old.check_unchanged()


def forget_records(root):
    for path in root.rglob(f"*{integrity.RECORD_SUFFIX}"):
        path.unlink()


@pytest.fixture
def sampled(monkeypatch, folder):
    """Make the tiny model's entry like a large one: checked by samples, and with a hole."""
    monkeypatch.setattr(integrity, "MAX_UNSAMPLED_BYTES", 1000)
    add_mtp_layers(folder)


@pytest.mark.parametrize("has_records", [True, False])
def test_damaged_entries_are_fetched_again(bucket, folder, cached, root, sampled, has_records):
    stream(first := cached(url := bucket.upload(folder)))
    digest = first.tokenizer_digest()
    if not has_records:
        forget_records(root)
    for path in root.rglob("*.object"):
        if str(path) == first.weights.files[0].path:
            zero_after(path, 70_000)
        else:
            flip_last_byte(path)
    snapshot = cached(url)
    assert snapshot.weights.missing_bytes
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert snapshot.tokenizer_digest() == digest
    bucket.proxy.requests.clear()
    assert not cached(url).weights.missing_bytes
    assert len(bucket.proxy.requests) == 1


def test_an_entry_without_a_record_is_compared_with_the_store_once(
    bucket, folder, cached, root, sampled
):
    stream(cached(url := bucket.upload(folder)))
    forget_records(root)
    assert not cached(url).weights.missing_bytes
    bucket.proxy.requests.clear()
    assert not cached(url).weights.missing_bytes
    assert len(bucket.proxy.requests) == 1


@pytest.mark.parametrize("has_records", [True, False])
def test_with_the_store_down_only_an_intact_entry_is_used(
    bucket, folder, cached, root, sampled, monkeypatch, has_records
):
    monkeypatch.setattr(store, "LISTING_RETRIES", 0)
    stream(first := cached(url := bucket.upload(folder)))
    if not has_records:
        forget_records(root)
    bucket.proxy.close()
    assert not cached(url).weights.missing_bytes
    zero_after(Path(first.weights.files[0].path), 70_000)
    assert cached(url).weights.missing_bytes


def test_an_entry_without_the_group_indices_is_fetched_again_once(
    bucket, folder, cached, monkeypatch
):
    """Version 0.1.0 did not download the g_idx tensors of a GPTQ model without act-order."""
    to_int4(folder, Scheme("gptq"))
    url, all_sources = bucket.upload(folder), Piece.sources.fget
    with monkeypatch.context() as patch:
        without = property(lambda piece: all_sources(replace(piece, ordered=None)))
        patch.setattr(Piece, "sources", without)
        stream(cached(url))
    upgraded = cached(url)
    assert upgraded.weights.missing_bytes
    assert has_the_weights_of(upgraded, stream(upgraded), folder)
    assert not cached(url).weights.missing_bytes

"""The hub by ranges, and through a proxy that breaks things."""

import json
import logging
import traceback
from itertools import pairwise

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from launcher.checkpoint.sources import retry
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from tests.support.editing import add_mtp_layers, shard
from tests.support.fake_hub import NAME, tree_entry
from tests.support.proxy import Answer, Proxy
from tests.support.remote import WEIGHTS, fetched_bytes, has_the_weights_of, stream


@pytest.fixture
def proxy(hub, monkeypatch):
    with Proxy(hub.url) as proxy:
        monkeypatch.setenv("HF_ENDPOINT", proxy.url)
        yield proxy


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_ranges_fill_the_librarys_cache(hub, proxy, folder, resolve, small_chunks, honours_ranges):
    add_mtp_layers(folder)
    shards, hub.honours_ranges = shard(folder), honours_ranges
    hub.publish(folder)
    snapshot = resolve(NAME)
    proxy.requests.clear()
    stream(snapshot)
    assert fetched_bytes(proxy) == sum((folder / name).stat().st_size for name in shards)
    assert (len(proxy.requests) > 2) == honours_ranges
    path = hf_hub_download(NAME, shards[0], cache_dir=hub.cache, local_files_only=True)
    assert (path, scan_cache_dir(hub.cache).warnings) == (snapshot.weights.files[0].path, [])
    proxy.close()
    resolve(NAME).weights.verify_checksums(Progress())


def test_it_needs_no_writable_disk_and_then_skips_tensors(hub, proxy, folder, resolve):
    add_mtp_layers(folder)
    hub.publish(folder)
    snapshot = resolve(NAME, download_dir=folder / "config.json" / "cache")
    assert len(snapshot.load_tokenizer().encode("abc")) == 3
    proxy.requests.clear()
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert fetched_bytes(proxy) < (folder / WEIGHTS).stat().st_size


@pytest.mark.parametrize("fault", [Answer(503), "drop", "hang"])
def test_every_kind_of_request_is_tried_again(hub, proxy, folder, resolve, monkeypatch, fault):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 0.3)
    hub.publish(folder)
    for pattern in ("/revision/", "/tree/", WEIGHTS, *["/config.json"] * (fault != "hang")):
        proxy.fail(pattern, fault)
    snapshot = resolve(NAME)
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert proxy.faults == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("HF_TOKEN", "hf_HIDDEN\vx"), ("HF_TOKEN", "hf_HIDDEN\xa0x"), ("HF_ENDPOINT", "127.0.0.1:1")],
)
def test_a_malformed_variable_is_named_at_once(hub, resolve, monkeypatch, caplog, name, value):
    monkeypatch.setattr(retry, "PATIENCE", 0.1)
    monkeypatch.setenv(name, value)
    with (
        pytest.raises(LaunchError, match=name) as caught,
        caplog.at_level(logging.INFO, "launcher"),
    ):
        resolve(NAME)
    assert "HIDDEN" not in str(caught.value)
    assert "trying again" not in caplog.text


def test_a_read_goes_on_where_it_stopped_and_waits_as_it_is_told(
    hub, proxy, folder, resolve, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.publish(folder)
    snapshot, size = resolve(NAME), (folder / WEIGHTS).stat().st_size
    proxy.requests.clear()
    proxy.fail(WEIGHTS, "cut", Answer(429, headers=(("retry-after", "1"),)), "stall")
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    half = size // 2
    assert [each.span[0] for each in proxy.requests] == [0, half, half, half + (size - half) // 2]
    assert [b.time - a.time for a, b in pairwise(proxy.requests)][1] >= 1


def test_the_tree_is_paged(hub, proxy, folder, resolve):
    commit = hub.publish(folder)
    page = json.dumps([tree_entry("old.bin", b"on the first page")])
    link = ("link", f'<{proxy.url}/api/models/{NAME}/tree/{commit}?cursor=2>; rel="next"')
    proxy.fail("/tree/", Answer(200, page, (link,)))
    selection = resolve(NAME).weights.checkpoints[0].selection
    assert (selection.names, list(selection.skipped)) == ((WEIGHTS,), ["old.bin"])


def test_a_mirror_without_the_tree_route(hub, proxy, folder, resolve):
    commit = hub.publish(folder)
    proxy.fail("/tree/", Answer(404), Answer(404))
    with pytest.raises(LaunchError, match="does not list its files"):
        resolve(NAME)
    entries = [tree_entry(*file) for file in hub.commits[commit].items()]
    siblings = [{"rfilename": e["path"], "size": e["size"], "blobId": e["oid"]} for e in entries]
    proxy.fail("blobs=", Answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings})))
    assert resolve(NAME).weights.plan.ranks == resolve(folder).weights.plan.ranks


def test_a_signed_redirect_is_reused_renewed_and_never_shown(
    hub, proxy, folder, resolve, monkeypatch, caplog
):
    commit = hub.publish(folder)
    with Proxy(hub.url) as cdn, caplog.at_level(logging.INFO):
        location = f"{cdn.url}/{NAME}/resolve/{commit}/{WEIGHTS}?Signature=HIDDEN"
        proxy.fail(WEIGHTS, *[Answer(302, headers=(("location", location),))] * 99)
        snapshot = resolve(NAME)
        monkeypatch.setattr(retry, "PATIENCE", 0.02)
        cdn.fail("", Answer(403), *[Answer(500)] * 99)
        with pytest.raises(LaunchError, match="HTTP 500") as caught:
            stream(snapshot)
        assert cdn.requests[1].time < proxy.requests[-1].time
        cdn.faults.clear()
        assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert len(cdn.requests) == len(proxy.weight_spans()) + 1  # the one that had expired
    assert not any("authorization" in each.headers for each in cdn.requests)
    assert "HIDDEN" not in caplog.text + "".join(traceback.format_exception(caught.value))

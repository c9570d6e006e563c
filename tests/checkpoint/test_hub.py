import fcntl
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from tokenizers import Tokenizer

from launcher.checkpoint.sources import retry
from launcher.checkpoint.sources.hub_cache import HubCache
from launcher.tasks.progress import CancelledWorkError, Progress
from server.errors import LaunchError
from tests.support.editing import (
    add_mtp_layers,
    described,
    edit_config,
    edit_tensors,
    flip_last_byte,
    shard,
    to_pickle,
)
from tests.support.fake_hub import NAME
from tests.support.models import SMOLLM2
from tests.support.process import wait_for

LAUNCHER = """
import json, sys
from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.sources.hub_cache import HubCache
from launcher.tasks.progress import Progress
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
{before}
checkpoint = resolve(checkpoint_options(Settings(model_path=sys.argv[1])))
checkpoint.weights.download(Progress())
checkpoint.make_current()
print(json.dumps(list(sys.modules)))
"""


def launch(model=NAME, before=""):
    command = [sys.executable, "-c", LAUNCHER.format(before=before), str(model)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def downloaded(snapshot):
    snapshot.weights.download(Progress())
    snapshot.make_current()
    return snapshot


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_plans_from_headers_and_downloads_only_what_it_needs(hub, folder, resolve, honours_ranges):
    shards = shard(folder)
    (folder / "original").mkdir()
    for name in ("pytorch_model.bin", "old.safetensors", "original/consolidated.safetensors"):
        (folder / name).write_bytes(b"unwanted")
    commit, hub.honours_ranges = hub.publish(folder), honours_ranges

    snapshot = resolve(NAME)
    size = sum((folder / name).stat().st_size for name in shards)
    assert snapshot.weights.plan.ranks == resolve(folder).weights.plan.ranks
    assert (snapshot.commit, snapshot.weights.missing_bytes, hub.downloads()) == (
        commit,
        size,
        [],
    )
    assert (snapshot.tokenizer_folder / "chat_template.jinja").exists()

    snapshot.weights.download(progress := Progress())
    assert hub.downloads() == shards
    assert (progress.done, progress.total, snapshot.weights.missing_bytes) == (size, size, 0)
    assert snapshot.weights.plan.files == snapshot.weights.files
    snapshot.check_unchanged()


@pytest.mark.parametrize("has_json", [True, False])
def test_only_the_best_form_of_a_vocabulary_is_fetched(hub, folder, resolve, has_json):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.model").write_bytes(b"unwanted")
    edit_config(folder, name="tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    if not has_json:
        (folder / "tokenizer.json").unlink()
    hub.publish(folder)
    here = {path.name for path in downloaded(resolve(NAME)).folder.iterdir()}
    wanted = {"tokenizer.json"} if has_json else {"vocab.json", "merges.txt"}
    assert here & {"tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model"} == wanted
    hub.requests.clear()
    assert len(resolve(NAME).load_tokenizer().encode("abc")) == 3
    assert hub.requests == []


def test_a_shard_of_draft_layers_is_never_fetched(hub, folder, resolve):
    add_mtp_layers(folder)
    shards = shard(folder, 24)  # a tensor each
    hub.publish(folder)
    downloaded(resolve(NAME))
    assert len(hub.downloads()) == len(shards) - 3
    hub.close()
    assert resolve(NAME).weights.missing_bytes == 0


def test_a_faulty_model_is_refused_before_its_download(hub, folder, resolve):
    with edit_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    hub.publish(folder)
    with pytest.raises(LaunchError, match=r"lack model\.norm\.weight"):
        resolve(NAME)
    assert hub.downloads() == []


def test_modelopts_own_config_is_read_before_any_download(hub, folder, resolve):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP4"}}')
    hub.publish(folder)
    with pytest.raises(LaunchError, match="quantized with modelopt MXFP4"):
        resolve(NAME)
    assert hub.downloads() == []


def test_a_pickle_is_described_after_its_download(hub, folder, resolve):
    to_pickle(folder)
    hub.publish(folder)
    snapshot = described(downloaded(resolve(NAME)))
    assert snapshot.weights.plan.ranks == described(resolve(folder)).weights.plan.ranks


def test_a_cached_model_costs_no_request_and_no_write(hub, folder, resolve, caplog):
    commit = hub.publish(folder)
    downloaded(resolve(NAME))
    hub.requests.clear()
    before = {path: path.lstat().st_mtime_ns for path in hub.cache.rglob("*")}
    with caplog.at_level(logging.INFO):
        downloaded(resolve(NAME)).weights.verify_checksums(Progress())
    assert hub.requests == []
    assert {path: path.lstat().st_mtime_ns for path in hub.cache.rglob("*")} == before
    assert commit in caplog.text


def test_a_cached_or_local_model_imports_nothing_heavy(hub, folder, resolve):
    hub.publish(folder)
    downloaded(resolve(NAME))
    for model in (NAME, folder):
        modules = set(json.loads(launch(model).communicate()[0]))
        assert not modules & {"huggingface_hub", "filelock", "numpy", "torch", "httpx", "httpx2"}


def test_a_refresh_moves_the_revision_only_once_it_is_complete(hub, folder, resolve):
    old = hub.publish(folder)
    downloaded(resolve(NAME))
    flip_last_byte(folder / "model.safetensors")
    new = hub.publish(folder)
    refreshed = resolve(NAME, refresh=True)
    assert (refreshed.commit, resolve(NAME).commit) == (new, old)
    downloaded(refreshed)
    assert resolve(NAME).commit == new


def test_revision_and_download_dir(hub, folder, resolve, tmp_path):
    tagged = hub.publish(folder, "v1")
    edit_config(folder, max_position_embeddings=99)
    hub.publish(folder)
    options = {"download_dir": tmp_path / "elsewhere"}
    snapshot = downloaded(resolve(NAME, revision="v1", **options))
    assert snapshot.folder.is_relative_to(tmp_path / "elsewhere")
    hub.close()
    for revision in ("v1", tagged):
        assert resolve(NAME, revision=revision, **options).config.max_positions == 4096


def test_the_library_reads_what_we_download(hub, folder, resolve):
    hub.publish(folder)
    snapshot = downloaded(resolve(NAME))
    path = hf_hub_download(NAME, "model.safetensors", cache_dir=hub.cache, local_files_only=True)
    assert path == snapshot.weights.files[0].path
    assert scan_cache_dir(hub.cache).warnings == []


@pytest.mark.parametrize("with_listing", [True, False])
def test_we_read_and_verify_what_the_library_downloads(hub, folder, resolve, with_listing):
    hub.publish(folder)
    snapshot = Path(snapshot_download(NAME, cache_dir=hub.cache, endpoint=hub.url))
    if not with_listing:
        shutil.rmtree(snapshot.parents[1] / "trees", ignore_errors=True)
        resolve(NAME).make_current()  # asks for the listing, once
    hub.requests.clear()
    resolve(NAME).weights.verify_checksums(Progress())
    flip_last_byte(snapshot / "model.safetensors")
    with pytest.raises(LaunchError, match=r"model\.safetensors is corrupt"):
        resolve(NAME).weights.verify_checksums(Progress())
    assert hub.requests == []


def test_a_small_file_missing_from_the_cache_is_fetched_if_it_can_be(hub, folder, resolve):
    commit = hub.publish(folder)
    template = downloaded(resolve(NAME)).folder / "chat_template.jinja"
    edit_config(folder, max_position_embeddings=99)
    hub.publish(folder)
    template.unlink()
    assert resolve(NAME).commit == commit
    template.unlink()
    hub.close()
    with pytest.raises(LaunchError, match=r"lacks the model's chat_template\.jinja"):
        resolve(NAME)
    assert resolve(NAME, chat_template="qwen3-reranker").commit == commit


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_small_file_missing_from_a_read_only_cache_is_read_into_memory(
    hub, folder, resolve, monkeypatch, name
):
    hub.publish(folder)
    complete = downloaded(resolve(NAME))
    digest = complete.tokenizer_digest()
    (complete.folder / name).unlink()
    cached = sorted(hub.cache.rglob("*"))
    monkeypatch.setattr(HubCache, "is_writable", lambda cache: False)  # root ignores permissions
    hub.requests.clear()
    snapshot = resolve(NAME)
    assert snapshot.tokenizer_digest() == digest
    tokenizer = snapshot.load_tokenizer()
    assert len(tokenizer.encode("abc")) == 3
    assert tokenizer.chat_template is not None
    snapshot.make_current()
    assert [path.rpartition("/")[2] for _, path, _ in hub.requests if "/resolve/" in path] == [name]
    assert snapshot.weights.files == complete.weights.files
    assert sorted(hub.cache.rglob("*")) == cached


def test_a_tokenizer_from_the_hub_brings_no_weights(hub, folder, resolve):
    hub.publish(folder)
    fetched = resolve(folder, tokenizer_path=NAME).tokenizer_folder
    assert (fetched / "tokenizer.json").exists()
    assert hub.downloads() == []
    hub.close()
    assert resolve(folder, tokenizer_path=NAME).tokenizer_folder == fetched


def test_four_launchers_download_once(hub, folder):
    shards = shard(folder)
    hub.publish(folder)
    hub.flowing.clear()
    launchers = [launch() for _ in range(4)]
    wait_for(lambda: sum(bool(part) for *_, part in hub.requests) == 4 * len(shards))
    hub.flowing.set()
    errors = [launcher.communicate()[1] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0] * 4, errors
    assert hub.downloads() == shards


def test_a_killed_holder_strands_nobody(hub, folder, resolve):
    hub.publish(folder)
    hub.flowing.clear()
    with launch() as holder, ThreadPoolExecutor() as pool:
        wait_for(hub.downloads)
        locks = hub.cache.rglob("*.launch-server.lock")
        assert {lock.stat().st_mode & 0o777 for lock in locks} == {0o666}
        snapshot = resolve(NAME)
        assert snapshot.weights.missing_bytes
        waiter = pool.submit(downloaded, snapshot)
        holder.kill()
        hub.flowing.set()
        waiter.result().weights.verify_checksums(Progress())
    assert partial_files(hub) == []


@pytest.fixture
def foreign_lock(hub, folder, monkeypatch):
    """The library's lock on the weights, as another user leaves it. Root could write any file."""
    hub.publish(folder)
    blob = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    (lock := HubCache(NAME, None).locks / f"{blob}.lock").parent.mkdir(parents=True)
    with lock.open("w") as file:
        inode, access = lock.stat().st_ino, os.access

        def is_allowed(path, mode, **options):
            foreign = os.path.exists(path) and os.stat(path).st_ino == inode
            return not (foreign and mode & os.W_OK) and access(path, mode, **options)

        monkeypatch.setattr(os, "access", is_allowed)
        yield file


def test_another_users_lock_is_waited_for_and_removed_only_once_free(
    hub, resolve, foreign_lock, caplog
):
    fcntl.flock(foreign_lock, fcntl.LOCK_EX)
    snapshot, progress = resolve(NAME), Progress()
    theirs = hub.cache / "models--someone--tiny/blobs" / Path(foreign_lock.name).name
    (theirs := theirs.with_suffix(".abcd.incomplete")).write_bytes(bytes(100))
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.INFO):
        download = pool.submit(snapshot.weights.download, progress)
        try:
            wait_for(lambda: "Waiting for another" in caplog.text or download.done())
            assert os.fstat(foreign_lock.fileno()).st_nlink == 1
            wait_for(lambda: progress.done == 100)  # their progress counts as ours
            assert (theirs.exists(), hub.downloads()) == (True, [])
        finally:
            fcntl.flock(foreign_lock, fcntl.LOCK_UN)
        download.result()
    assert os.fstat(foreign_lock.fileno()).st_nlink == 0
    assert (progress.done, snapshot.weights.missing_bytes) == (progress.total, 0)


def test_a_download_that_cannot_be_recorded_fails_only_as_a_job(hub, folder, resolve, caplog):
    hub.publish(folder)
    (cache := HubCache(NAME, None).folder).mkdir(parents=True)
    (cache / "launch-server").touch()  # where a folder must go
    with pytest.raises(LaunchError, match="cannot be saved in"):
        downloaded(resolve(NAME, refresh=True))
    downloaded(resolve(NAME))
    assert "The next start will ask the hub again" in caplog.text


def test_a_stalled_download_can_be_cancelled(hub, folder, resolve):
    hub.publish(folder)
    hub.flowing.clear()
    with ThreadPoolExecutor() as pool:
        download = pool.submit(resolve(NAME).weights.download, progress := Progress())
        wait_for(hub.downloads)
        progress.cancelled.set()
        assert isinstance(download.exception(), CancelledWorkError)
    assert resolve(NAME).weights.missing_bytes


def test_a_full_disk_leaves_nothing_that_passes_as_complete(hub, folder, resolve):
    hub.publish(folder)
    launcher = launch(
        before="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [99999]*2)"
    )
    assert "cannot be saved in" in launcher.communicate()[1]
    snapshot = resolve(NAME)
    assert snapshot.weights.missing_bytes
    downloaded(snapshot).weights.verify_checksums(Progress())


def test_a_file_that_lands_unlike_its_header_is_refused(hub, folder, resolve):
    files = hub.commits[hub.publish(folder)]
    snapshot = resolve(NAME)
    files["model.safetensors"] = files["model.safetensors"].replace(b"lm_head", b"lm_HEAD")
    with pytest.raises(LaunchError, match="not the file that the hub described"):
        downloaded(snapshot)


def test_a_gated_model_needs_a_token(hub, folder, resolve, monkeypatch):
    hub.publish(folder)
    hub.token = "hf_accepted"
    with pytest.raises(LaunchError, match=r"is gated.*HF_TOKEN"):
        resolve(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert downloaded(resolve(NAME)).weights.missing_bytes == 0


def test_each_failure_of_the_hub_has_its_own_message(hub, folder, resolve, monkeypatch):
    def failure(model=NAME, **settings):
        with pytest.raises(LaunchError) as caught:
            resolve(model, **settings)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    monkeypatch.setattr(retry, "PATIENCE", 0)
    hub.publish(folder)
    assert "neither a folder here nor a model" in failure("someone/else")
    assert "no revision 'v9'" in failure(revision="v9")
    assert "--download-dir" in failure(download_dir=folder / "config.json" / "cache", refresh=True)
    hub.status = 403
    assert "denies access" in failure()
    hub.status = 500
    assert "HTTP 500" in failure()
    hub.close()
    assert "Connection refused" in failure()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "offline mode is on" in failure()


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "/x"},
        {"HF_HOME": "~/h"},
        {"HF_HOME": "/h", "HF_HUB_CACHE": "$HOME/c"},
    ],
)
def test_the_cache_is_where_the_library_has_it(variables, monkeypatch):
    env = {"HOME": "/home/someone", **variables}
    script = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    theirs = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip()
    monkeypatch.setattr(os, "environ", env)
    ours = HubCache(NAME, None).root
    monkeypatch.undo()
    assert str(ours) == theirs


def test_the_real_hub_gives_the_plan_of_the_downloaded_model(smollm2_folder, resolve, tmp_path):
    remote = resolve(SMOLLM2, download_dir=tmp_path / "hub")
    local = resolve(smollm2_folder)
    assert remote.weights.plan.ranks == local.weights.plan.ranks
    assert remote.weights.missing_bytes == local.weights.files[0].size
    local.weights.verify_checksums(Progress())

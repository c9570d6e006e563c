"""A hub cache that is out of date, incomplete or damaged never changes an answer."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import errors, hf_hub_download, snapshot_download

from launcher.checkpoint import resolve as resolving
from launcher.checkpoint.sources.hub_cache import HubCache
from server.errors import LaunchError
from tests.support.editing import edit_config, flip_last_byte, zero_after
from tests.support.fake_hub import NAME
from tests.support.pooling import write_modules
from tests.support.remote import WEIGHTS, stream

TRANSFORMERS_ASKS_FOR = {
    *("config.json", "generation_config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
}


def fill_cache(hub, names):
    for name in names:
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(NAME, name, cache_dir=hub.cache, endpoint=hub.url)


def test_an_update_takes_the_newest_commit_and_keeps_it(hub, folder, resolve, monkeypatch):
    hub.publish(folder)
    stream(old := resolve(NAME))
    flip_last_byte(folder / WEIGHTS)
    commit = hub.publish(folder)
    stream(new := resolve(NAME, is_update=True))
    assert new.commit == commit
    hub.close()
    old.check_unchanged()  # as before a restore
    HubCache(NAME, None).save_commit("main", old.commit)
    assert resolving.resolve(new.options).commit == commit
    with pytest.raises(LaunchError, match="cannot be fetched"):
        resolve(NAME, is_update=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve(NAME, is_update=True).commit == old.commit


def test_an_update_does_not_ask_about_the_tokenizer_or_the_draft(hub, folder, resolve):
    hub.publish(folder)
    stream(resolve(NAME))
    hub.close()
    resolve(folder, is_update=True, tokenizer_path=NAME, speculative_draft_model_path=NAME)


def test_the_hub_is_asked_once_what_transformers_left_out(hub, folder, resolve, monkeypatch):
    write_modules(folder, Pooling={"pooling_mode": "mean"})
    hub.publish(folder)
    fill_cache(hub, TRANSFORMERS_ASKS_FOR)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(LaunchError, match=r"whether the model has modules\.json.*--download-only"):
        resolve(NAME, is_embedding=True)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    resolve(NAME, is_embedding=True).make_current()
    hub.requests.clear()
    assert resolve(NAME, is_embedding=True).task == resolve(folder).task
    assert hub.requests == []


@pytest.mark.parametrize("filler", ["transformers", "snapshot", "snapshot with no listing"])
def test_a_text_model_starts_offline(hub, folder, resolve, monkeypatch, filler):
    (folder / "generation_config.json").unlink()
    (folder / ".gitattributes").write_text("*.safetensors filter=lfs")
    hub.publish(folder)
    if filler == "transformers":
        fill_cache(hub, TRANSFORMERS_ASKS_FOR)
    else:
        snapshot_download(NAME, cache_dir=hub.cache, endpoint=hub.url)
    if filler == "snapshot with no listing":
        shutil.rmtree(HubCache(NAME, None).folder / "trees", ignore_errors=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve(NAME).tokenizer_digest() == resolve(folder).tokenizer_digest()


@pytest.mark.parametrize("name", sorted(TRANSFORMERS_ASKS_FOR - {"config.json", WEIGHTS}))
def test_a_file_that_nobody_asked_for_is_not_taken_as_absent(hub, folder, resolve, name):
    edit_config(folder, name="tokenizer_config.json", added_tokens_decoder=None)
    hub.publish(folder)
    fill_cache(hub, TRANSFORMERS_ASKS_FOR - {name})
    hub.close()
    with pytest.raises(LaunchError, match=f"whether the model has {name}"):
        resolve(NAME)


@pytest.mark.parametrize("name", [WEIGHTS, "chat_template.jinja", "config.json"])
@pytest.mark.parametrize("is_ours", [True, False])
def test_a_damaged_blob_is_downloaded_again(hub, folder, resolve, monkeypatch, name, is_ours):
    commit = hub.publish(folder)
    if is_ours:
        stream(resolve(NAME))
    else:
        fill_cache(hub, TRANSFORMERS_ASKS_FOR)
    path = HubCache(NAME, None).commit_folder(commit) / name
    zero_after(path, path.stat().st_size // 2)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(LaunchError, match="--download-only"):
        resolve(NAME)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    stream(resolve(NAME))
    assert path.read_bytes() == (folder / name).read_bytes()


def test_real_zeros_and_an_edited_config_are_not_damage(hub, folder, resolve):
    zero_after(folder / WEIGHTS, 70_000)
    hub.publish(folder)
    cached = Path(snapshot_download(NAME, cache_dir=hub.cache, endpoint=hub.url))
    edit_config(cached, max_position_embeddings=99)
    hub.close()
    assert resolve(NAME).config.max_positions == 99

"""A snapshot identifies one version of a model, and never mixes it with another."""

import os
import shutil

import pytest

from launcher.tasks.progress import Progress
from server.errors import LaunchError
from tests.support.editing import edit_config, flip_last_byte
from tests.support.fake_hub import NAME
from tests.support.pooling import write_modules


def rewrite(path):
    path.write_bytes(path.read_bytes() + b" ")


@pytest.mark.parametrize(
    ("name", "change", "word", "is_read_by_tokenizer"),
    [
        ("config.json", rewrite, "changed", True),
        ("tokenizer.json", rewrite, "changed", True),
        ("chat_template.jinja", os.unlink, "vanished", True),
        ("added_tokens.json", lambda path: path.write_text("{}"), "appeared", True),
        ("1_Pooling/config.json", rewrite, "changed", False),
        ("modules.json", os.unlink, "vanished", False),
    ],
)
def test_a_change_to_a_small_file_is_noticed(
    folder, resolve, name, change, word, is_read_by_tokenizer
):
    write_modules(folder, Pooling={"pooling_mode": "mean"})
    snapshot = resolve(folder)
    (folder / "README.md").write_text("no part of the model")
    snapshot.check_unchanged()
    assert resolve(folder).fingerprint == snapshot.fingerprint
    change(folder / name)
    assert resolve(folder).fingerprint != snapshot.fingerprint
    snapshot.weights.check_unchanged()
    refusing = [snapshot.check_unchanged]
    if is_read_by_tokenizer:
        refusing += [snapshot.load_tokenizer, snapshot.tokenizer_digest]
    for use in refusing:
        with pytest.raises(LaunchError, match=f"{name} has {word}"):
            use()


def test_a_template_file_and_a_draft_are_part_of_the_version(folder, resolve, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    draft = shutil.copytree(folder, tmp_path / "draft")
    flags = {"chat_template": str(template), "speculative_draft_model_path": draft}
    for path in (template, draft / "config.json"):
        snapshot = resolve(folder, **flags)
        rewrite(path)
        assert resolve(folder, **flags).fingerprint != snapshot.fingerprint
        with pytest.raises(LaunchError, match=f"^{path} has changed"):
            snapshot.check_unchanged()


def test_the_tokenizers_digest_follows_content_and_options(folder, resolve, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    flip_last_byte(copy / "model.safetensors")
    first, second = resolve(folder), resolve(copy)
    assert first.fingerprint != second.fingerprint
    assert first.tokenizer_digest() == second.tokenizer_digest()
    assert resolve(copy, tool_call_parser="hermes").tokenizer_digest() != first.tokenizer_digest()
    edit_config(copy, eos_token_id=5)
    assert resolve(copy).tokenizer_digest() != first.tokenizer_digest()


def test_caching_a_hub_model_keeps_its_fingerprint(hub, folder, resolve):
    hub.publish(folder)
    first = resolve(NAME)
    first.weights.download(Progress())
    first.make_current()
    hub.requests.clear()
    first.check_unchanged()
    assert (resolve(NAME).fingerprint, hub.requests) == (first.fingerprint, [])
    flip_last_byte(folder / "model.safetensors")
    hub.publish(folder)
    assert resolve(NAME, refresh=True).fingerprint != first.fingerprint


def test_caching_a_bucket_model_keeps_its_fingerprint(bucket, folder, resolve, tmp_path):
    url, cache = bucket.upload(folder), {"download_dir": tmp_path / "downloads"}
    first = resolve(url, **cache)
    first.weights.download(Progress())
    bucket.proxy.requests.clear()
    first.check_unchanged()
    assert bucket.proxy.requests == []
    assert resolve(url, **cache).fingerprint == first.fingerprint
    rewrite(folder / "chat_template.jinja")
    assert resolve(bucket.upload(folder), **cache).fingerprint != first.fingerprint


def test_the_digest_and_the_tokenizer_share_one_download_from_a_bucket(bucket, folder, resolve):
    snapshot = resolve(bucket.upload(folder))
    bucket.proxy.requests.clear()
    snapshot.tokenizer_digest()
    snapshot.load_tokenizer()
    (request,) = bucket.proxy.requests
    assert request.path.endswith("/tokenizer.json")

"""A child that stands in for the vocabulary changes no answer, and leaves nothing behind."""

import shutil
from contextlib import suppress

import psutil
import pytest

from launcher import host
from server.errors import LaunchError
from server.frontend.text.tokenizer import load_tokenizer
from server.frontend.text.vocabulary import stand_in as stand_in_module
from server.frontend.text.vocabulary.stand_in import StandIn, start_stand_in
from tests.frontend.test_vocabulary import (
    TEXTS,
    byte_level_json,
    sentencepiece_json,
    side_files,
    write,
)
from tests.support.process import ServerProcess, wait_for


def stand_ins(process=None):
    found = []
    for child in psutil.Process(process).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("stand_in_process" in str(child.cmdline()))
    return found


def load_both(folder):
    local = load_tokenizer(folder, folder, None)
    return local, load_tokenizer(folder, folder, None, stand_in=StandIn(folder))


def answers(tokenizer):
    ids = [tokenizer.encode(text) for text in [*TEXTS, ("a cat", "sat")]]
    texts = [tokenizer.decode(row, skip_special_tokens=False) for row in ids]
    added = repr(sorted(tokenizer.backend.get_added_tokens_decoder().items()))
    return ids, texts, added, tokenizer.end_token_ids, tokenizer.named_tokens


@pytest.mark.parametrize(
    ("save", "model_type"),
    [(byte_level_json, "llama"), (sentencepiece_json, "mistral"), (sentencepiece_json, "llama")],
)
def test_answers_are_the_same_before_and_after_the_take_over(tmp_path, save, model_type):
    (plain := tmp_path / "plain").mkdir()
    saved = save(plain)
    next_id = max(saved.get_vocab().values()) + 1
    for config, files in side_files(next_id):
        folder = shutil.copytree(plain, tmp_path / "model")
        write(folder, files | {"tokenizer_config.json": config})
        write(folder, {"config.json": {"model_type": model_type}})
        local, remote = load_both(folder)
        shutil.rmtree(folder)
        assert answers(remote) == answers(local)
        assert len(stand_ins()) == 1
        remote.backend.take_over()
        assert not stand_ins()
        assert answers(remote) == answers(local)


def test_a_call_that_fails_in_the_child_raises_here(tmp_path):
    byte_level_json(tmp_path)
    _, remote = load_both(tmp_path)
    with pytest.raises(OverflowError):
        remote.decode([-1])
    assert remote.decode(remote.encode("the cat")) == "the cat"
    remote.backend.close()


@pytest.mark.parametrize(
    "use",
    [
        lambda tokenizer: tokenizer.encode("the cat " * 10_000),
        lambda tokenizer: tokenizer.escaper.encode("the cat", add_special_tokens=False),
    ],
    ids=["long text", "escaper"],
)
def test_other_uses_take_over(tmp_path, use):
    byte_level_json(tmp_path)
    local, remote = load_both(tmp_path)
    assert use(remote) == use(local)
    assert not stand_ins()


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_the_files_are_read_if_the_child_stops_answering(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(stand_in_module, "_TIMEOUT_SECONDS", 3.0)
    byte_level_json(tmp_path)
    local, remote = load_both(tmp_path)
    for child in stand_ins():
        getattr(child, fault)()
    assert answers(remote) == answers(local)
    assert not stand_ins()


def test_a_warning_and_an_error_still_reach_the_user(tmp_path, caplog):
    size = byte_level_json(tmp_path).get_vocab_size()
    write(tmp_path, {"added_tokens.json": {"[CITE]": size + 5}})
    load_tokenizer(tmp_path, tmp_path, None, stand_in=StandIn(tmp_path))
    assert f"'[CITE]' the id {size + 5}, but it gets {size}" in caplog.text
    write(tmp_path, {"tokenizer.json": {}})
    with pytest.raises(LaunchError, match="not a valid tokenizer"):
        load_tokenizer(tmp_path, tmp_path, None, stand_in=StandIn(tmp_path))
    assert not stand_ins()


def test_a_small_or_missing_vocabulary_starts_no_child(tmp_path):
    assert start_stand_in(tmp_path) is None
    byte_level_json(tmp_path)
    assert start_stand_in(tmp_path) is None


@pytest.mark.skipif(host.usable_cores() < 2, reason="One core gains nothing from a child.")
def test_a_server_takes_over_once_it_is_idle(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    with (folder / "tokenizer.json").open("a") as file:
        file.write(" " * 2**20)
    with ServerProcess(folder, "--device", "cpu") as server:
        wait_for(server.startup)
        wait_for(lambda: stand_ins(server.process.pid))
        first = server.generate("Hello")
        wait_for(lambda: not stand_ins(server.process.pid))
        second = server.generate("Hello")
        assert (second["text"], second["output_ids"]) == (first["text"], first["output_ids"])

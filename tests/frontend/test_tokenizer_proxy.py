"""A child that holds the vocabulary changes no answer, and leaves nothing behind."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from launcher import host
from server.errors import LaunchError
from server.frontend.text.tokenizer import load_tokenizer
from server.frontend.text.vocabulary.proxy import TokenizerProxy, start_proxy
from tests.support.gate import Gate
from tests.support.process import ServerProcess, wait_for
from tests.support.vocabularies import (
    TEXTS,
    byte_level_json,
    sentencepiece_json,
    side_files,
    write,
)


def children(process=None):
    found = []
    for child in psutil.Process(process).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("proxy_process" in str(child.cmdline()))
    return found


def load_both(folder):
    local = load_tokenizer(folder, folder, None)
    return local, load_tokenizer(folder, folder, None, proxy=TokenizerProxy(folder))


def answers(tokenizer):
    ids = [tokenizer.encode(text) for text in [*TEXTS, ("a cat", "sat")]]
    texts = [tokenizer.decode(row, skip_special_tokens=False) for row in ids]
    added = repr(sorted(tokenizer.backend.get_added_tokens_decoder().items()))
    return ids, texts, added, tokenizer.end_token_ids, tokenizer.named_tokens


@pytest.mark.parametrize(
    ("save", "model_type"),
    [(byte_level_json, "llama"), (sentencepiece_json, "mistral"), (sentencepiece_json, "llama")],
)
def test_answers_are_the_same_before_and_after_the_local_load(tmp_path, save, model_type):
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
        assert len(children()) == 1
        remote.backend.load_locally()
        assert not children()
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
def test_other_uses_load_the_vocabulary_here(tmp_path, use):
    byte_level_json(tmp_path)
    local, remote = load_both(tmp_path)
    assert use(remote) == use(local)
    assert not children()


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_the_front_takes_over_if_the_child_stops_answering(tmp_path, caplog, fault):
    byte_level_json(tmp_path)
    local, remote = load_both(tmp_path)
    for child in children():
        getattr(child, fault)()
    assert answers(remote) == answers(local)
    assert caplog.text.count("does not answer") == 1
    assert not children()


def test_a_warning_and_an_error_still_reach_the_user(tmp_path, caplog):
    size = byte_level_json(tmp_path).get_vocab_size()
    write(tmp_path, {"added_tokens.json": {"[CITE]": size + 5}})
    load_tokenizer(tmp_path, tmp_path, None, proxy=TokenizerProxy(tmp_path))
    assert f"'[CITE]' the id {size + 5}, but it gets {size}" in caplog.text
    write(tmp_path, {"tokenizer.json": {}})
    with pytest.raises(LaunchError, match="not a valid tokenizer"):
        load_tokenizer(tmp_path, tmp_path, None, proxy=TokenizerProxy(tmp_path))
    assert not children()


def test_a_small_or_missing_vocabulary_starts_no_child(tmp_path):
    assert start_proxy(tmp_path) is None
    byte_level_json(tmp_path)
    assert start_proxy(tmp_path) is None


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """Return a model whose tokenizer.json is large enough for a child."""
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    with (folder / "tokenizer.json").open("a") as file:
        file.write(" " * 2**20)
    return folder


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path, "serving")


@pytest.fixture
def server(folder, gate):
    """Yield a server whose first request waits at `gate`, so that the child is not ended yet."""
    if host.usable_cores() < 2:
        pytest.skip("One core gains nothing from a child.")
    with ThreadPoolExecutor() as pool, ServerProcess(folder, env=gate.env) as server:
        wait_for(server.startup)
        server.first_reply = pool.submit(server.generate, "Hello")
        gate.wait(server)
        assert len(children(server.process.pid)) == 1
        yield server


def test_a_server_loads_the_vocabulary_itself_once_it_is_idle(server, gate):
    gate.open()
    first = server.first_reply.result()
    wait_for(lambda: not children(server.process.pid))
    second = server.generate("Hello")
    assert (second["text"], second["output_ids"]) == (first["text"], first["output_ids"])


def test_a_grammar_uses_the_childs_vocabulary_while_other_requests_do(server, gate, folder):
    (folder / "tokenizer.json").unlink()
    with ThreadPoolExecutor() as pool:
        constrained = pool.submit(server.generate, "Hello", regex="yes|no")
        gate.open()
        while not constrained.done():
            assert server.http.post("/tokenize", json={"prompt": "Hello"}).json()["count"] == 5
    assert constrained.result()["text"] in ("yes", "no")


def test_the_server_goes_on_if_it_loses_both_the_child_and_the_files(server, gate, folder):
    (folder / "tokenizer.json").unlink()
    for child in children(server.process.pid):
        child.kill()
    gate.open()
    assert server.first_reply.result()["text"] == server.generate("Hello")["text"]
    assert server.http.post("/tokenize", json={"prompt": "Hello"}).json()["count"] == 5

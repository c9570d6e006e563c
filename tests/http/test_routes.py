"""Information, the tokenizer, and the admin operations."""

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from server.frontend.text.tokenizer import load_tokenizer
from tests.support.process import wait_for
from tests.support.scripted import BOS, VOCAB_SIZE, error_of, metrics, send_raw
from tests.support.serving import admin

ADMIN = {"Authorization": "Bearer admin"}


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_info(server, prefix):
    assert server.http.get(prefix + "model_info").json() == {"model_path": "x"}
    info = server.http.get(prefix + "server_info").json()
    assert info == {"api_key": "********", "version": "1.2.3"}


@pytest.mark.parametrize("text", ["", "é <s>", "long " * 2000], ids=len)
def test_tokenize_and_back(server, text):
    reply = server.http.post("/tokenize", json={"prompt": text}).json()
    tokens = server.tokenizer.encode(text)
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 8192}
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"text": text}


def test_detokenize_takes_only_the_vocabulary(server):
    assert server.http.post("/detokenize", json={"tokens": [VOCAB_SIZE - 1]}).json()["text"] == ""
    for token in (-1, VOCAB_SIZE):
        error_of(server.http.post("/detokenize", json={"tokens": [token]}), 400)


def test_a_plain_prompt_gets_a_bos_and_a_rendered_chat_no_second_one(start, tiny_folder, tmp_path):
    backend = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<s>{{ messages[0].content }}{{ ending }}")
    server = start(load_tokenizer(tiny_folder, tmp_path, None))
    server.generate(text="ab")
    chat = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"ending": "b"}}
    server.http.post("/v1/chat/completions", json=chat)
    expected = [BOS, backend.token_to_id("a"), backend.token_to_id("b")]
    assert [submit.prompt for submit in server.engine.submitted] == [expected, expected]
    error_of(server.generate(text=""), 400)  # A BOS alone is not a prompt.


def test_flush_cache(server):
    before = server.engine.flushes
    assert server.http.post("/flush_cache").json()["success"]
    assert server.http.get("/flush_cache").json()["success"]
    assert server.http.post("/flush_cache?timeout=5", json={}).json()["success"]
    for body in ("not JSON", '{"model": 1}', '{"modle": "tiny"}'):
        error_of(server.http.post("/flush_cache", content=body), 400)
    assert server.engine.flushes == before + 3


def test_a_number_is_not_a_switch(server):
    body = {"model_path": "good", "abort_all_requests": 1}
    response = server.http.post("/update_weights_from_disk", json=body, headers=ADMIN)
    assert error_of(response, 400)["param"] == "abort_all_requests"


def test_abort_needs_to_know_what(server):
    assert error_of(server.http.post("/abort_request", json={}), 400)["param"] == "rid"


def test_update_weights(server):
    def update(path):
        return server.http.post(
            "/update_weights_from_disk", json={"model_path": path}, headers=ADMIN
        )

    assert update("good").json() == {
        "success": True,
        "message": "The weights have been updated.",
        "weight_version": "1",
        "commit": None,
        "fingerprint": "abc",
    }
    refused = update("bad")
    assert error_of(refused, 400)["message"] == "There is no such checkpoint."
    assert refused.json()["success"] is False
    assert error_of(update("nul\0"), 400)["param"] == "model_path"


def test_an_updates_message_describes_the_state_after_its_wait(start):
    server = start(admin_api_key="admin")
    server.call(server.lifecycle.gate.clear)
    update = server.in_background(admin, server, "/update_weights_from_disk", model_path="good")
    wait_for(lambda: server.lifecycle.operations)
    server.call(server.lifecycle.become, "sleeping")
    server.call(server.lifecycle.gate.set)
    assert update.result().json()["message"] == "The weights will be loaded on resume."


def test_an_operation_outlives_the_client_that_asked_for_it(server):
    server.call(server.lifecycle.gate.clear)
    with send_raw(server.port, "/release_memory_occupation", {}, "Authorization: Bearer admin\r\n"):
        wait_for(lambda: server.lifecycle.operations)
    wait_for(lambda: metrics(server.http).get("http_responses_total:499"))
    server.call(server.lifecycle.gate.set)
    assert wait_for(lambda: server.lifecycle.operations == ["begin sleep", "end sleep"])


def test_a_sleeping_server_describes_itself_and_does_not_generate(start):
    server = start()
    server.call(server.lifecycle.become, "sleeping")
    assert "sleeping" in error_of(server.generate(stream=True), 503)["message"]
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "tiny"

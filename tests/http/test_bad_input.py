"""Each bad request gets one error that names its key, and nothing reaches the engine."""

import dataclasses
import re
import socket
import threading
from pathlib import Path

import pytest

from server.frontend import limits
from server.frontend.text.tokenizer import Tokenizer, load_tokenizer
from server.http.connections import limits as connection_limits
from tests.support.scripted import CONTEXT_LENGTH, VOCAB_SIZE, error_of, send_raw


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"text": ""}, "text"),
        ({"text": []}, "text"),
        ({"text": ["a", ""], "stream": True}, "text"),
        ({"text": ["a", 1]}, "text[1]"),
        ({"text": ["a"] * (limits.BATCH_SIZE + 1)}, "text"),
        ({"text": "a" * CONTEXT_LENGTH}, "text"),
        ({"input_ids": []}, "input_ids"),
        ({"input_ids": [[1], []]}, "input_ids"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"input_ids": [VOCAB_SIZE]}, "input_ids"),
        ({"input_ids": [10**30]}, "input_ids"),
        ({"input_ids": [1, True]}, "input_ids[1]"),
        ({"input_ids": [1] * (CONTEXT_LENGTH + 1)}, "input_ids"),
        ({"text": "a", "stream": "yes"}, "stream"),
        ({"text": "a", "lora_path": "adapter"}, "lora_path"),
        ({"text": "a", "image_data": "cat.png"}, "text"),
        ({"text": "a", "video_data": "cat.mp4"}, "video_data"),
        ({"text": "a", "top_logprobs_num": 1}, "top_logprobs_num"),
        ({"text": "a", "return_logprob": True, "top_logprobs_num": 129}, "top_logprobs_num"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid"),
        ({"text": "a", "model": 1}, "model"),
        ({"text": "a", "lora_path": False}, "lora_path"),
        ({"text": "a", "priority": "high"}, "priority"),
        ({"text": "a", "priority": 2**63}, "priority"),
        ({"text": "a", "token_ids_logprob": False}, "token_ids_logprob"),
        ({"text": "a", "cache_salt": 1}, "cache_salt"),
        ({"text": "a", "cache_salt": "a" * (limits.RID_CHARS + 1)}, "cache_salt"),
        ({"text": "a", "extra_key": ["x", "y"]}, "extra_key"),
    ],
)
def test_bad_requests(server, body, param):
    assert error_of(server.http.post("/generate", json=body), 400)["param"] == param
    assert not server.engine.submitted


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", "1"),
        ("temperature", 10**400),
        ("top_p", -0.1),
        ("top_k", -2),
        ("min_p", 1.5),
        ("frequency_penalty", 3),
        ("repetition_penalty", 0),
        ("max_new_tokens", -1),
        ("max_new_tokens", 1.5),
        ("min_new_tokens", 129),
        ("n", 0),
        ("n", limits.SAMPLES + 1),
        ("stop", 1),
        ("stop", ["a"] * (limits.STOP_STRINGS + 1)),
        ("stop", "a" * (limits.STOP_STRING_CHARS + 1)),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("sampling_seed", 2**64),
        ("logit_bias", {"cat": 1}),
        ("logit_bias", {"1": 101}),
        ("logit_bias", {str(VOCAB_SIZE): 1}),
        ("logit_bias", dict.fromkeys(map(str, range(limits.LOGIT_BIASES + 1)), 1)),
        ("structural_tag", "{}"),
        ("max_tokens", 5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_sampling(server, key, value):
    error = error_of(server.generate({key: value}), 400)
    assert key in error["param"]
    assert key in error["message"]
    assert not server.engine.submitted


@pytest.mark.parametrize(
    "content",
    [
        b'{"text": "a"',
        b'["a"]',
        b"null",
        b'{"text": "\\ud800"}',
        b'{"text": "\xff"}',
        b'{"text": "a", "sampling_params": {"temperature": NaN}}',
        b'{"text": "a", "sampling_params": {"temperature": 1e999}}',
        b'{"input_ids": [%b]}' % (b"9" * 5000),
        b"[" * 100_000,
    ],
    ids=lambda content: str(content[:24]),
)
def test_broken_json_and_unicode(server, content):
    assert error_of(server.http.post("/generate", content=content), 400)["message"]


def test_unknown_routes_and_methods(server):
    error_of(server.http.get("/nowhere"), 404)
    for response, allowed in [
        (server.http.get("/generate"), "POST"),
        (server.http.put("/livez"), "GET"),
    ]:
        error_of(response, 405)
        assert allowed in response.headers["allow"]


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_sends_too_much_still_gets_to_read_why(server):
    body = {"text": "a" * limits.BODY_BYTES}
    with send_raw(server.port, "/generate", body, "Connection: close\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 2**20 for _ in range(limits.BODY_BYTES // 2**20 + 1))
    error_of(server.http.post("/generate", content=chunks), 413)
    assert server.generate().is_success


def test_probes_answer_while_a_huge_prompt_is_tokenized_and_only_its_head_is(server, monkeypatch):
    entered, leave, lengths = threading.Event(), threading.Event(), []
    encode = Tokenizer.encode

    def slow_encode(self, text, **options):
        lengths.append(len(text))
        entered.set()
        leave.wait(60)
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    huge = server.in_background(server.generate, text="word " * 2**19)
    entered.wait(60)
    assert server.http.get("/livez", timeout=30).status_code == 200
    leave.set()
    assert "context length" in error_of(huge.result(), 400)["message"]
    assert sum(lengths) <= 16 * CONTEXT_LENGTH


def test_a_bug_is_a_500_in_the_same_shape_and_frees_its_place(start, byte_tokenizer):
    broken = dataclasses.replace(byte_tokenizer, backend=None)
    server = start(broken, max_running_requests=1, max_queued_requests=0)
    for _ in range(2):
        assert "NoneType" not in error_of(server.generate(), 500)["message"]


def test_without_a_tokenizer_ids_work_and_text_is_refused(start, tmp_path):
    server = start(load_tokenizer(tmp_path, tmp_path, None, required=False))
    server.engine.script = [7]
    reply = server.generate({"max_new_tokens": 2}, input_ids=[1]).json()
    assert (reply["text"], reply["output_ids"]) == ("", [7, 7])
    for response in (
        server.generate(text="a"),
        server.generate({"stop": "a"}, input_ids=[1]),
        server.http.post("/tokenize", json={"prompt": "a"}),
    ):
        assert "no tokenizer" in error_of(response, 400)["message"]
    chat = {"messages": [{"role": "user", "content": "a"}]}
    error = error_of(server.http.post("/v1/chat/completions", json=chat), 400)
    assert "--chat-template" in error["message"]


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|", page)]
    constants = [*vars(limits).items(), *vars(connection_limits).items()]
    assert stated == [value for name, value in constants if name.isupper()]

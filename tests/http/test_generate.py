"""`/generate`, against an engine whose tokens the test chooses."""

import http.client
import json
import socket

import pytest

from server.core.protocol import Sampling
from tests.support.process import wait_for
from tests.support.scripted import (
    BOS,
    CONTEXT_LENGTH,
    EOS,
    VOCAB_SIZE,
    error_of,
    events,
    metrics,
    send_raw,
)


def test_reply(server):
    script = server.say("Paris")
    reply = server.generate(text="Hi!", rid="mine").json()
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": "Paris",
        "output_ids": script,
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "stop", "matched": EOS},
            "prompt_tokens": 3,
            "completion_tokens": 6,
            "cached_tokens": 0,
            "weight_version": "0",
        },
    }
    assert server.engine.submitted[0].sampling == Sampling(stop_token_ids=(EOS,))


def test_every_sampling_key_reaches_the_engine(server):
    same = {"max_new_tokens": 9, "min_new_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7}
    same |= {"min_p": 0.1, "frequency_penalty": 1, "presence_penalty": -1, "repetition_penalty": 2}
    renamed = {"sampling_seed": 5, "logit_bias": {"3": -100}, "stop_token_ids": [1]}
    server.generate(same | renamed | {"ignore_eos": True})
    expected = Sampling(**same, seed=5, logit_bias=((3, -100),), stop_token_ids=(1,))
    assert server.engine.submitted[0].sampling == expected


def test_what_sglang_clients_send_by_default_passes(server):
    sampling = {"stop": None, "regex": None, "top_k": None, "spaces_between_special_tokens": True}
    response = server.generate(sampling, lora_path=None, image_data=None, log_metrics=True)
    assert response.json()["text"] == "ok"


def test_a_body_needs_no_content_type(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # what `curl -d` claims
    assert server.http.post("/generate", content='{"text": "a"}', headers=form).is_success


@pytest.mark.parametrize("asked", [None, 10**30])
def test_output_is_cut_to_the_room_in_the_context(server, asked):
    server.say("a", then=())
    sampling = {"max_new_tokens": asked, "min_new_tokens": 50, "top_k": 10**30}
    meta = server.generate(sampling, input_ids=[1] * (CONTEXT_LENGTH - 3)).json()["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 3}
    sent = server.engine.submitted[0].sampling
    assert (sent.min_new_tokens, sent.top_k) == (3, VOCAB_SIZE)


def test_a_batch_with_samples_is_one_flat_list(server):
    sampling = [{"n": 2, "max_new_tokens": 1}, {"max_new_tokens": 0}]
    replies = server.generate(sampling, input_ids=[[1], [2, 3]], rid=["a", "b"]).json()
    got = [(r["meta_info"]["id"], r["meta_info"]["prompt_tokens"], r["text"]) for r in replies]
    assert got == [("a_0", 1, "o"), ("a_1", 1, "o"), ("b", 2, "")]
    assert isinstance(server.generate(text=["one"]).json(), list)


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1])
def test_each_sample_has_its_own_seed_and_the_first_has_the_one_it_would_have_alone(server, seed):
    server.generate({"sampling_seed": seed})
    server.generate({"sampling_seed": seed, "n": 3})
    alone, *seeds = [submit.sampling.seed for submit in server.engine.submitted]
    assert seeds[0] == alone
    assert len(set(seeds)) == 3
    assert all(0 <= each < 2**63 for each in seeds)


def test_a_stream_is_cumulative_and_ends_like_the_whole_reply(server):
    server.say("abc")
    options = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0, "rid": "r"}
    whole = server.generate(**options).json()
    stream = events(server.generate(stream=True, **options))
    assert all("abc".startswith(event["text"]) for event in stream)
    assert not any(event["meta_info"]["finish_reason"] for event in stream[:-1])
    for reply in (whole, stream[-1]):
        del reply["meta_info"]["e2e_latency"]
    assert stream[-1] == whole


def test_an_incremental_stream_of_a_batch(start):
    server = start(incremental_streaming_output=True)
    script = server.say("abc")
    stream = events(server.generate(text=["x", "y"], stream=True, return_logprob=True))
    for index in (0, 1):
        own = [event for event in stream if event["index"] == index]
        assert "".join(event["text"] for event in own) == "abc"
        assert [token for event in own for token in event["output_ids"]] == script
        assert [
            e[1] for event in own for e in event["meta_info"]["output_token_logprobs"]
        ] == script


def test_logprobs(server):
    a, b, c = server.say("abc", then=())
    options = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}

    def meta(start):
        body = {"input_ids": [b, c], "logprob_start_len": start} | options
        return server.generate({"max_new_tokens": 1}, **body).json()["meta_info"]

    everything = meta(0)
    assert everything["output_token_logprobs"] == [[-a, a, "a"]]
    assert everything["output_top_logprobs"] == [[[-a, a, "a"], [-b, b, "b"]]]
    assert everything["input_token_logprobs"] == [[None, b, "b"], [-c, c, "c"]]
    assert everything["input_top_logprobs"][0] is None
    assert meta(1)["input_token_logprobs"] == [[-c, c, "c"]]
    assert meta(2)["input_token_logprobs"] == meta(-1)["input_token_logprobs"] == []


def test_a_split_character_never_reaches_a_stream_as_a_replacement(server):
    server.say("é🙂")
    texts = [event["text"] for event in events(server.generate(stream=True))]
    assert set(texts) <= {"", "é", "é🙂"}
    assert texts[-1] == "é🙂"


def test_a_stop_string_never_leaks_and_frees_the_sequence(server):
    server.say("a <EN <END> b", then=())
    sampling = {"stop": ["<END>"], "max_new_tokens": None}
    stream = events(server.generate(sampling, stream=True))
    assert all("a <EN ".startswith(event["text"]) for event in stream)
    assert stream[-1]["text"] == "a <EN "
    assert stream[-1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": "<END>"}
    assert not server.engine.running


@pytest.mark.parametrize(
    ("sampling", "text"),
    [
        ({"stop": "b<END>"}, "a.b"),  # held back, then released at the end
        ({"stop": ".b<END>", "max_new_tokens": 2}, "a."),
        ({"stop": ".", "no_stop_trim": True}, "a."),
        ({"stop": ".", "min_new_tokens": 2}, "a.b"),
        ({"skip_special_tokens": False}, "a.b<s>"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a.b<s></s>"),
        ({"ignore_eos": True, "max_new_tokens": 7}, "a.ba"),
    ],
)
def test_where_the_text_ends(server, sampling, text):
    server.say("a.b", then=(BOS, VOCAB_SIZE - 1, EOS))  # One of these has no token.
    assert server.generate(sampling).json()["text"] == text


def test_a_stop_token_is_counted_and_not_shown(server):
    a, b, *_ = server.say("abc")
    reply = server.generate({"stop_token_ids": [b]}).json()
    assert (reply["text"], reply["output_ids"]) == ("a", [a, b])


def test_a_failed_sequence_fails_its_request_alone(server):
    server.engine.fail_at = 2
    failing = server.generate([{}, {"max_new_tokens": 1}], text=["a", "b"])
    assert error_of(failing, 500)["message"] == "The logits are not finite."
    assert events(server.generate(stream=True))[-1]["error"]["code"] == 500
    assert server.generate({"max_new_tokens": 2}).json()["text"] == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_every_sequence(server, stream):
    server.limit_steps(1)
    body = {"text": ["a", "b"], "sampling_params": {"n": 2}, "stream": stream}
    with send_raw(server.port, "/generate", body):
        wait_for(lambda: len(server.engine.running) == 4)
    assert wait_for(lambda: not server.engine.running)


def test_a_stalled_reader_holds_no_backlog_and_no_place(start):
    server = start(max_running_requests=1, max_queued_requests=0)
    server.say("a", then=())
    tokens = 4000  # Sent one by one, their cumulative events would total 800 MB.
    body = {"text": "a", "sampling_params": {"max_new_tokens": tokens}, "stream": True}
    body |= {"return_logprob": True, "top_logprobs_num": 5}
    with send_raw(server.port, "/generate", body, "Connection: close\r\n") as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
        wait_for(lambda: metrics(server.http)["generation_tokens_total"] == tokens)
        assert server.generate({"max_new_tokens": 1}).json()["text"] == "a"
        with http.client.HTTPResponse(stalled) as reader:
            reader.begin()
            received = reader.read()
    assert len(received) < 50 * 2**20
    *_, last, _done = [line for line in received.split(b"\n") if line.startswith(b"data: ")]
    assert json.loads(last.removeprefix(b"data: "))["text"] == "a" * tokens


def test_abort_ends_only_the_request_named(server):
    server.limit_steps(1)
    named = server.in_background(server.generate, text=["a", "b"], rid="job")
    other = server.in_background(server.generate, rid="job2", stream=True)
    wait_for(lambda: [count for _, count in list(server.engine.running.values())] == [1, 1, 1])
    assert server.http.post("/abort_request", json={"rid": "job"}).is_success
    for reply in named.result().json():
        assert (reply["text"], reply["meta_info"]["finish_reason"]["type"]) == ("o", "abort")
    assert len(server.engine.running) == 1
    server.http.post("/abort_request", json={"abort_all": True}, headers={"x-api-key": "admin"})
    assert events(other.result())[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_abort_reaches_a_request_held_by_the_start(start):
    server = start(ready=False)
    held = server.in_background(server.generate, rid="early")
    wait_for(lambda: metrics(server.http)["requests_queued"] == 1)
    server.http.post("/abort_request", json={"rid": "early"})
    server.call(server.lifecycle.become, "ready")
    assert held.result().json()["meta_info"]["finish_reason"]["type"] == "abort"


def test_priority_reaches_the_engine_from_every_route(server):
    messages = [{"role": "user", "content": "a"}]
    server.generate(priority=-3)
    server.http.post("/v1/completions", json={"prompt": "a", "priority": 4})
    server.http.post("/v1/chat/completions", json={"messages": messages, "priority": 5})
    assert [each.priority for each in server.engine.submitted] == [-3, 4, 5]


def test_values_that_other_servers_take_are_read_as_they_read_them(server):
    sampling = {"top_p": 0, "top_k": 0, "stop": "", "regex": "", "stream_interval": 4}
    assert server.generate(sampling, log_metrics=False).json()["text"] == "ok"
    sent = server.engine.submitted[0]
    assert (sent.sampling.temperature, sent.sampling.top_k, sent.grammar) == (0, -1, None)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_path": "adapter"},
        {"token_ids_logprob": [1]},
        {"token_ids_logprob": [270], "return_logprob": True},
        {"token_ids_logprob": [1] * 129, "return_logprob": True},
        {"token_ids_logprob": [[1], [2]], "return_logprob": True},
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(server, keys):
    assert error_of(server.generate(**keys), 400)["param"].startswith(next(iter(keys)))

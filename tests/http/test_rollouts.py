"""What trainers and routers send: the keys of a rollout, prompt logprobs, and polls for load."""

import pytest

from tests.support.process import wait_for
from tests.support.scripted import EOS, error_of

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
SLIME = {"temperature": 0.8, "top_p": 1.0, "top_k": -1, "max_new_tokens": 8, "sampling_seed": 3}
SLIME |= {"stop": None, "stop_token_ids": None, "skip_special_tokens": False, "no_stop_trim": True}
SLIME |= {"spaces_between_special_tokens": False}


def test_slimes_rollout_keeps_special_tokens_and_adds_no_spaces(server):
    tokens = server.say("a<s>b")
    reply = server.generate(SLIME, input_ids=[5, 6], return_logprob=True).json()
    assert reply["text"] == "a<s>b</s>"
    assert [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]] == tokens
    assert server.engine.submitted[0].sampling.temperature == 0.8


def test_verls_rollout_with_its_unused_keys_as_nulls(server):
    sampling = {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0}
    unused = ["text", "image_data", "video_data", "logprob_start_len", "top_logprobs_num"]
    unused += ["token_ids_logprob", "lora_path", "custom_logit_processor"]
    reply = server.generate(sampling, input_ids=[5], rid="a", **dict.fromkeys(unused))
    assert reply.json()["output_ids"][-1] == EOS


def test_a_replay_that_the_server_cannot_record_is_refused_by_name(server):
    top_p_replay = server.generate(SLIME | {"custom_params": {"return_top_p_token_ids": True}})
    assert error_of(top_p_replay, 400)["param"] == "sampling_params.custom_params"
    routing_replay = server.generate(SLIME, return_routed_experts=True)
    assert error_of(routing_replay, 400)["param"] == "return_routed_experts"


def test_load_counts_unfinished_sequences_until_they_are_aborted(start):
    server = start()
    server.limit_steps(1)
    server.say("ok")
    running = server.in_background(server.generate, {"n": 2}, input_ids=[5, 6, 7])
    expected = [{"num_reqs": 2, "num_waiting_reqs": 0, "num_tokens": 8, "dp_rank": 0}]
    wait_for(lambda: server.http.get("/get_load").json() == expected)
    path = "/v1/loads?include=core,disagg,queues"
    assert server.http.get(path).json()["loads"][0]["num_running_reqs"] == 2
    server.http.post("/abort_request", json={"abort_all": True})
    assert set(server.http.get(path).json()["loads"][0].values()) == {0}
    assert running.result()


def test_load_counts_requests_that_wait_for_the_model(start):
    server = start(ready=False)
    waiting = server.in_background(server.generate)
    wait_for(lambda: server.http.get("/get_load").json()[0]["num_waiting_reqs"] == 1)
    server.call(server.lifecycle.become, "ready")
    assert waiting.result().is_success


@pytest.mark.parametrize(("count", "output_count"), [(0, None), (2, None), (1, 3), (3, 1)])
def test_prompt_logprobs_of_a_completion(server, count, output_count):
    body = {"prompt": [5, 6], "prompt_logprobs": count, "logprobs": output_count, "n": 2}
    for choice in server.http.post("/v1/completions", json=body).json()["choices"]:
        first, second = choice["prompt_logprobs"]
        assert (first, list(second)) == (None, [str(6 + rank) for rank in range(count or 1)])
        text = server.tokenizer.token_bytes(6).decode()
        assert second["6"] == {"logprob": -6, "rank": 1 if count else None, "decoded_token": text}
        assert choice["text"] == "ok"
        if output_count is None:
            assert choice["logprobs"] is None
        else:
            assert choice["logprobs"]["text_offset"] == [0, 1, 2]
            assert len(choice["logprobs"]["top_logprobs"][0]) == output_count


@pytest.mark.parametrize("keys", [{}, {"logprobs": True, "top_logprobs": 1}])
def test_prompt_logprobs_of_a_chat(server, keys):
    body = CHAT | keys | {"prompt_logprobs": 2, "return_token_ids": True}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    positions, logprobs = reply["prompt_logprobs"][1:], reply["choices"][0]["logprobs"]
    assert [int(next(iter(scores))) for scores in positions] == reply["prompt_token_ids"][1:]
    assert [entry["rank"] for entry in positions[0].values()] == [1, 2]
    assert len(logprobs["content"][0]["top_logprobs"]) == 1 if keys else logprobs is None


@pytest.mark.parametrize(
    ("route", "body"),
    [("chat/completions", CHAT | {"stream": True}), ("responses", {"input": "Hi"})],
)
def test_prompt_logprobs_are_refused_where_a_reply_has_no_place_for_them(server, route, body):
    reply = server.http.post(f"/v1/{route}", json=body | {"prompt_logprobs": 1})
    assert error_of(reply, 400)["param"] == "prompt_logprobs"

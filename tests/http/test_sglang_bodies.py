"""Bodies of the kinds that SGLang's clients send to /generate."""

import pytest

from server.core.protocol import Sampling
from tests.support.scripted import EOS, error_of


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": None, "log_metrics": False, "modalities": [], "bootstrap_host": None},
        {"parameters": {"a": 1}, "tools": [{}], "response_format": {"type": "text"}},
        {"require_reasoning": True, "return_prompt_token_ids": True},
        dict.fromkeys(["model", "priority", "extra_key", "token_ids_logprob", "lora_path"]),
        {"lora_path": [None]},
    ],
)
def test_unknown_keys_and_nulls_change_nothing(server, keys):
    assert server.generate(**keys).json()["text"] == "ok"
    (sent,) = server.engine.submitted
    assert (sent.sampling, sent.priority) == (Sampling(stop_token_ids=(EOS,)), 0)


@pytest.mark.parametrize("key", ["cache_salt", "extra_key"])
def test_a_batch_takes_one_salt_or_one_for_each_prompt(server, key):
    server.generate(text=["a", "b"], **{key: "x"})
    server.generate(text=["a", "b"], **{key: ["x", "y"]})
    first, second, third, fourth = (submit.cache_salt for submit in server.engine.submitted)
    assert first == second == third != fourth


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("temperature", 0, "in sampling_params, as temperature"),
        ("regex", "a|b", "in sampling_params, as regex"),
        ("json_schema", "{}", "in sampling_params, as json_schema"),
        ("max_tokens", 1, "in sampling_params, as max_new_tokens"),
        ("seed", 0, "in sampling_params, as sampling_seed"),
        ("parameters", {"temperature": 0}, "in sampling_params"),
        ("response_format", {"type": "json_object"}, "json_schema in sampling_params"),
    ],
)
def test_a_sampling_key_at_the_top_is_refused(server, key, value, remedy):
    error = error_of(server.generate(**{key: value}), 400)
    assert error["param"] == key
    assert remedy in error["message"]


@pytest.mark.parametrize(
    "route", ["completions", "chat/completions", "responses", "messages", "messages/count_tokens"]
)
@pytest.mark.parametrize(
    ("keys", "remedy"),
    [({"sampling_params": {"n": 1}}, "top level"), ({"max_new_tokens": 1}, "named max_tokens")],
)
def test_another_route_refuses_the_keys_of_generate(server, route, keys, remedy):
    body = {"input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    body |= {"prompt": "Hi"} if route == "completions" else {}
    assert server.http.post(f"/v1/{route}", json=body).is_success
    reply = server.http.post(f"/v1/{route}", json=body | keys)
    assert reply.status_code == 400
    assert remedy in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/embeddings", "/encode", "/v1/rerank", "/tokenize"])
def test_a_route_that_does_not_sample_refuses_sampling_params(server, route):
    reply = server.http.post(route, json={"sampling_params": {"n": 1}})
    assert error_of(reply, 400)["param"] == "sampling_params"

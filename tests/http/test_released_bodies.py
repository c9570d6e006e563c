"""Bodies that a79c0fe answered with 200, because it ignored keys that now have a meaning."""

import pytest

from server.core.protocol import Sampling
from tests.support.scripted import EOS


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0, "max_new_tokens": 1, "max_tokens": 1, "seed": 1, "json_schema": "{}"},
        {"parameters": {"a": 1}, "tools": [{}], "response_format": {"type": "text"}},
        {"max_thinking_tokens": 9, "require_reasoning": True, "return_prompt_token_ids": True},
        *({"priority": value} for value in ("high", 1.5, [1], 2**64)),
        *({"token_ids_logprob": value} for value in (False, "", {})),
    ],
)
def test_generate_ignores_them_still(server, keys):
    assert server.generate(**keys).json()["text"] == "ok"
    (sent,) = server.engine.submitted
    assert (sent.sampling, sent.priority) == (Sampling(stop_token_ids=(EOS,)), 0)


@pytest.mark.parametrize("key", ["cache_salt", "extra_key"])
def test_a_salt_of_any_shape_keeps_its_prompts_apart(server, key):
    salts = ["", 1, 2, "a" * 300, "a" * 301, {"a": 1}, [], ["a", "b"], ["a", "c"], ["a"] * 1025]
    for salt in salts * 2:
        assert server.generate(**{key: salt}).status_code == 200
    sent = [each.cache_salt for each in server.engine.submitted]
    assert len(set(sent)) == len(salts)
    server.generate(text=["a", "b"], **{key: [None, 1]})
    assert [each.cache_salt for each in server.engine.submitted[-2:]] == sent[:2]


def test_a_number_still_serves_as_these_switches(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "parallel_tool_calls": 1}
    body |= {"continue_final_message": 0, "stream_options": {"continuous_usage_stats": 0}}
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    body, key = {"model_path": "a", "abort_all_requests": 0}, {"Authorization": "Bearer admin"}
    assert server.http.post("/update_weights_from_disk", json=body, headers=key).status_code == 200

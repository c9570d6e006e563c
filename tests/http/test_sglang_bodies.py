"""Bodies of the kinds that SGLang's clients send to /generate."""

import pytest

from server.core.protocol import Sampling
from tests.support.scripted import EOS


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0, "max_new_tokens": 1, "max_tokens": 1, "seed": 1, "json_schema": "{}"},
        {"parameters": {"a": 1}, "tools": [{}], "response_format": {"type": "text"}},
        {"max_thinking_tokens": 9, "require_reasoning": True, "return_prompt_token_ids": True},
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

"""Requests that load, unload and select the adapters of a real server."""

from tests.support.adapters import assert_scores
from tests.support.serving import PROMPT, admin

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def post(server, **body):
    usual = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_logprob": True}
    return server.http.post("/generate", json=usual | body)


def assert_from(model, reply):
    assert "meta_info" in reply, reply
    meta = reply["meta_info"]
    scores = (meta.get("input_token_logprobs") or [])[1:] + meta["output_token_logprobs"]
    assert_scores(model, PROMPT, reply["output_ids"], [score for score, *_ in scores])


def assert_serves(server, models, **body):
    """In one batch. `models` is by adapter."""
    replies = post(server, input_ids=[PROMPT] * len(models), lora_path=list(models), **body).json()
    for model, reply in zip(models.values(), replies, strict=True):
        assert_from(model, reply)


def load_adapter(server, name, folder, **body):
    return admin(server, "/load_lora_adapter", lora_name=name, lora_path=str(folder), **body)


def unload_adapter(server, name):
    return admin(server, "/unload_lora_adapter", lora_name=name)

"""A server that was started by a line for vLLM, on a folder as a trainer left it."""

import json

import pytest

from tests.support.editing import edit_config
from tests.support.models import reference_logprobs, save_model, tiny_model
from tests.support.process import ServerProcess
from tests.support.serving import ADMIN_FLAGS, PROMPT, update

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
TURN_END = 257


def export(seed, folder):
    """Returns the model that YaRN makes of the folder, in which nothing names its end token."""
    rope = {"rope_theta": 1e6}
    model = tiny_model("qwen3", seed, rope_parameters=rope | YARN, max_position_embeddings=128)
    save_model(model, folder)
    edit_config(folder, rope_parameters=rope, max_position_embeddings=32, eos_token_id=None)
    edit_config(folder, name="tokenizer_config.json", eos_token="<s>")
    (folder / "generation_config.json").unlink()
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    export(0, folder := tmp_path_factory.mktemp("first"))
    flags = ("--rope-scaling", json.dumps(YARN), "--max_model_len", "0.1k", "-tp", 1, *ADMIN_FLAGS)
    with ServerProcess(folder, *flags, "--served-model-name", "one", "org/two") as server:
        yield server.wait_ready()


def test_each_served_name_is_listed_and_replies_carry_the_first(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(c["id"], c["max_model_len"]) for c in cards] == [("one", 100), ("org/two", 100)]
    assert server.http.get("/v1/models/org/two").json() == cards[1]
    body = {"model": "org/two", "prompt": "Hi", "max_tokens": 1}
    assert server.http.post("/v1/completions", json=body).json()["model"] == "one"


def test_a_chat_stops_where_the_template_ends_a_turn_and_a_completion_does_not(server):
    def finish(route, **body):
        body |= {"max_tokens": 3, "logit_bias": {TURN_END: 100}}
        return server.http.post(route, json=body).json()["choices"][0]["finish_reason"]

    assert finish("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}]) == "stop"
    assert finish("/v1/completions", prompt="Hi") == "length"


def test_overrides_hold_across_an_update(server, tmp_path):
    model = export(1, tmp_path)
    assert update(server, tmp_path).json()["success"]
    body = {"input_ids": PROMPT, "return_logprob": True, "logprob_start_len": 0}
    reply = server.http.post("/generate", json=body | {"sampling_params": {"max_new_tokens": 0}})
    scored = [entry[0] for entry in reply.json()["meta_info"]["input_token_logprobs"][1:]]
    expected = reference_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert scored == pytest.approx(expected.tolist(), abs=1e-3)

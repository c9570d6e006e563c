"""Flags and requests for a server that has several models."""

from tests.support.faults.forked import generate
from tests.support.serving import ADMIN_FLAGS, PROMPT, is_from

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def models_flags(folders, most=None):
    entries = [f"{name}={folder}" for name, folder in folders.items()]
    return ["--models", *entries, *ADMIN_FLAGS, *(["--max-loaded-models", most] if most else [])]


def post_to_model(server, name, **sampling):
    body = {"model": name, "input_ids": PROMPT, "sampling_params": GREEDY | sampling}
    return server.http.post("/generate", json=body)


def ask_model(server, name, **sampling):
    response = post_to_model(server, name, **sampling)
    assert response.status_code == 200, response.text + server.log
    return response.json()


async def assert_model_matches(model, reference):
    assert is_from(reference, {"output_ids": await generate(model, PROMPT)})

"""Requests that tests send to a real server, and checks of its replies against transformers."""

import re

import torch

from tests.support.models import reference_logprobs

# It has tokens from each rank's part of the vocabulary.
SHARDED_PROMPT = [3, 250, 17, 130, 68, 67, 200, 135, 134, 9] * 3
PROMPT = list(range(40))  # long enough to be cached
ADMIN_FLAGS = ("--admin-api-key", "admin")


def admin(server, route, **body):
    return server.http.post(route, json=body, headers={"Authorization": "Bearer admin"})


def update(server, folder):
    return admin(server, "/update_weights_from_disk", model_path=str(folder))


def is_from(model, reply):
    tokens = reply["output_ids"]
    return tokens == reference_logprobs(model, PROMPT + tokens).argmax(1)[39:-1].tolist()


def served_logprobs(server, prompt=SHARDED_PROMPT):
    body = {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    meta = server.http.post("/generate", json=body).json()["meta_info"]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    return [entry[1] for entry in entries], torch.tensor([entry[0] for entry in entries[1:]])


def assert_server_matches(server, reference, prompt=SHARDED_PROMPT):
    tokens, ours = served_logprobs(server, prompt)
    expected = reference(tokens)[torch.arange(len(ours)), tokens[1:]]
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def metric_value(server, name):
    return float(
        re.search(rf"(?m)^launch_server_{name}(?:{{.*}})? (.*)", server.http.get("/metrics").text)[
            1
        ]
    )

"""Running ahead in a rank, on the simulated GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from launcher.worker.stepper import Stepper
from server.core import protocol
from tests import simulator as gpu
from tests.support import engine
from tests.support.process import ServerProcess


def test_an_update_after_a_stop_token_waits_for_the_step_that_ran_past_it(tiny_folder, simulator):
    plan, sent = engine.plan_for(tiny_folder), []
    loaded = engine.load(plan, **gpu.CUDA)
    stepper = Stepper(0, SimpleNamespace(send=sent.append), [])
    stepper.attach(loaded, engine.CONFIG)
    stepper.handle(engine.request(0, [1, 2], logit_bias=((3, 100.0),), stop_token_ids=(3,)))
    while not sent:
        stepper.step()
    assert sent[0].outputs[0].finish == "stop"
    assert stepper.busy
    stepper.finish_in_flight()
    assert not stepper.busy
    loaded.commit(plan, engine.ignore_progress)  # on another stream: a race would raise
    engine.verify(loaded)


@pytest.mark.usefixtures("inference_mode")
def test_long_prompt_logprobs_are_sent_in_pieces_before_the_first_output(tiny_folder, monkeypatch):
    monkeypatch.setattr(protocol, "_PIECE_BYTES", 100)
    loaded, sent = engine.load(engine.plan_for(tiny_folder)), []
    request = replace(engine.request(0, range(40)), logprobs=2, prompt_logprobs_from=1)
    ((whole, *_),) = engine.generate(loaded, request)
    stepper = Stepper(0, SimpleNamespace(send=sent.append), [])
    stepper.attach(loaded, engine.CONFIG)
    stepper.handle(request)
    while not any(result.outputs for result in sent):
        stepper.step()
    *pieces, first = (output for result in sent for output in result.outputs)
    assert all(piece.is_partial and len(piece.prompt_logprobs.rows) <= 100 for piece in pieces)
    assert [row for piece in pieces for row in piece.prompt_logprobs] == list(whole.prompt_logprobs)
    assert (first.is_partial, first.token, first.prompt_logprobs) == (False, whole.token, None)


def test_two_ranks_that_run_ahead_give_the_tokens_of_one_that_does_not(tiny_folder):
    sampling = {"max_new_tokens": 12, "repetition_penalty": 1.3, "top_p": 0.9}
    prompts = [list(range(id, 9 * id + 1)) for id in range(4)]
    alone = engine.generate(
        engine.load(engine.plan_for(tiny_folder)),
        *(engine.request(i, p, temperature=1, seed=i, **sampling) for i, p in enumerate(prompts)),
    )
    expected = [[output.token for output in outputs] for outputs in alone]
    stops = [tokens[4 + 2 * id] for id, tokens in enumerate(expected)]

    def served(id):
        options = {"ignore_eos": True, "sampling_seed": id, "stop_token_ids": [stops[id]]}
        body = {"input_ids": prompts[id], "sampling_params": sampling | options}
        return server.http.post("/generate", json=body).json()["output_ids"]

    flags = (*gpu.FLAGS, "--tp-size", 2, "--chunked-prefill-size", 16)
    with ServerProcess(tiny_folder, *flags, env=gpu.environment()) as server:
        server.wait_ready()
        with ThreadPoolExecutor(4) as pool:
            got = list(pool.map(served, range(4)))
        held = {"regex": "[a-z]{12}!", "n": 2}
        body = {"text": ["a", "b"], "sampling_params": [held, sampling]}
        replies = server.http.post("/generate", json=body).json()
    assert all(re.fullmatch(held["regex"], reply["text"]) for reply in replies[:2])
    assert got == [each[: each.index(stop) + 1] for each, stop in zip(expected, stops, strict=True)]

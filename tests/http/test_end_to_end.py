"""The API over the real launcher and engine."""

from contextlib import ExitStack

import pytest

from tests.http.scripted import EOS, metrics, send_raw
from tests.support.models import reference_logprobs
from tests.support.process import ServerProcess, wait_for

PROMPT = list(range(10, 110))


@pytest.fixture(scope="module")
def real(tiny_folder):
    with ServerProcess(tiny_folder, "--max-running-requests", 4, "--device", "cpu") as server:
        yield server.wait_settled()


def ids(real, **sampling):
    return real.generate(PROMPT, ignore_eos=True, **sampling)["output_ids"]


def test_logprobs_are_the_models_own_whatever_the_sampling(real, tiny):
    real.generate(PROMPT)  # A cached prefix must still be scored.
    sampling = {"temperature": 0.3, "top_k": 2, "logit_bias": {"5": 100}, "max_new_tokens": 3}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    body |= {"logprob_start_len": 40, "top_logprobs_num": 3}
    meta = real.http.post("/generate", json=body).json()["meta_info"]

    tokens = [*PROMPT, 5, 5, 5]
    expected = reference_logprobs(tiny, tokens)
    chosen = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    assert [token for _, token, _ in chosen] == tokens[40:]
    for row, (logprob, token, _), top in zip(expected[39:-1], chosen, tops, strict=True):
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [entry[0] for entry in top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_echo_scores_a_prompt(real, tiny):
    body = {"prompt": [PROMPT[:4], [7]], "max_tokens": 0, "echo": True, "logprobs": 0}
    longer, single = real.http.post("/v1/completions", json=body).json()["choices"]
    expected = reference_logprobs(tiny, PROMPT[:4])[[0, 1, 2], PROMPT[1:4]].tolist()
    assert longer["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert single["logprobs"]["token_logprobs"] == [None]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1e-5},
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "min_p": 1},
    ],
    ids=str,
)
def test_the_edge_of_each_range_is_greedy_and_not_nan(real, sampling):
    assert ids(real, **sampling) == ids(real)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1])
def test_a_vanishing_repetition_penalty_repeats(real, temperature):
    assert set(ids(real, repetition_penalty=1e-300, temperature=temperature)) <= set(PROMPT)


def test_a_seeded_request_is_the_same_whatever_shares_its_batch(real):
    seeded = {"temperature": 1, "sampling_seed": 7, "max_new_tokens": 16, "ignore_eos": True}
    alone = real.generate(PROMPT, **seeded)["output_ids"]
    body = {"input_ids": [[1, 2], PROMPT], "sampling_params": [{"n": 2}, seeded | {"n": 2}]}
    *_, first, second = real.http.post("/generate", json=body).json()
    assert alone == first["output_ids"] != second["output_ids"]


def test_min_new_tokens_holds_off_the_end_token(real):
    reply = real.generate(PROMPT, logit_bias={str(EOS): 100}, min_new_tokens=3)
    assert reply["output_ids"].index(EOS) == 3


def test_prefix_hits_are_reported_until_a_flush(real):
    prompt = PROMPT[::-1]
    before = metrics(real.http)["prefix_hit_tokens_total"]
    cold, warm = real.generate(prompt), real.generate(prompt)
    assert cold["meta_info"]["cached_tokens"] == 0 < warm["meta_info"]["cached_tokens"]
    assert cold["output_ids"] == warm["output_ids"]
    hits = metrics(real.http)["prefix_hit_tokens_total"] - before
    assert hits == warm["meta_info"]["cached_tokens"]
    real.http.post("/flush_cache")
    assert real.generate(prompt)["meta_info"]["cached_tokens"] == 0


def test_the_pool_is_whole_after_disconnects(real):
    def load():
        values = metrics(real.http)
        return values["requests_running"], values["requests_queued"], values["kv_tokens_used"] > 0

    endless = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
    finished = metrics(real.http)["e2e_request_latency_seconds_count"]
    with ExitStack() as clients:
        for stream in [False, True] * 3:
            clients.enter_context(send_raw(real.port, "/generate", endless | {"stream": stream}))
        wait_for(lambda: load() == (4, 2, True))
    wait_for(lambda: load() == (0, 0, False))
    assert metrics(real.http)["e2e_request_latency_seconds_count"] == finished
    assert real.http.get("/health_generate").status_code == 200

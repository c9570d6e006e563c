"""The API over the real launcher and engine."""

import json
import re
from contextlib import ExitStack

import psutil
import pytest

from tests.support.models import reference_logprobs
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import EOS, error_of, events, metrics, send_raw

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


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"choice": ["a.b (c)", "é|\n\\d"]}, r"a\.b \(c\)|é\|\n\\d"),
        ({"regex": "[a-c]{3}", "json": None, "disable_any_whitespace": False}, "[a-c]{3}"),
        ({"grammar": 'root ::= "y" | "n"'}, "y|n"),
        ({"grammar": 'start: "y" | "n"'}, "y|n"),
        ({"json": {"enum": [17]}}, "17"),
        ({"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_structured_outputs_constrain_a_chat_and_a_completion(real, outputs, pattern):
    body = {"structured_outputs": outputs, "max_tokens": 12, "n": 4, "seed": 0}
    completion = real.http.post("/v1/completions", json=body | {"prompt": "a"}).json()
    body["messages"] = [{"role": "user", "content": "Hi"}]
    chat = real.http.post("/v1/chat/completions", json=body).json()
    texts = [choice["text"] for choice in completion["choices"]]
    texts += [choice["message"]["content"] for choice in chat["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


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


def test_named_tokens_are_scored_beside_the_likeliest(real, tiny):
    named, prompt = [[3, 200, 3], [], [9]], PROMPT[:5]
    body = {"input_ids": [prompt] * 3, "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    replies = real.http.post("/generate", json=body | {"token_ids_logprob": named}).json()
    for tokens, reply in zip(named, replies, strict=True):
        meta, expected = reply["meta_info"], reference_logprobs(tiny, prompt + reply["output_ids"])
        tops = [[entry[1] for entry in row] for row in meta["output_top_logprobs"]]
        assert tops == expected[4:6].topk(2).indices.tolist()
        assert ("input_token_ids_logprobs" in meta) == bool(tokens)
        if tokens:
            first, *rows = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
            assert first is None
            assert rows == [
                [[pytest.approx(row[token].item(), abs=1e-3), token, None] for token in tokens]
                for row in expected[:-1]
            ]


def test_a_salt_keeps_prefixes_apart_on_every_route(real):
    def cached(**keys):
        body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}} | keys
        return real.http.post("/generate", json=body).json()["meta_info"]["cached_tokens"]

    assert cached(cache_salt="ab") == cached(extra_key="ab") == 0
    assert cached(cache_salt="a", extra_key="b") == 0
    assert cached(cache_salt="ab") == len(PROMPT) - 1
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": "c", "extra_key": "d"}
    usage = real.http.post("/v1/completions", json=body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert cached(cache_salt="c", extra_key="d") == len(PROMPT) - 1


def test_grammars_hold_batches_samples_and_streams(real):
    schema = {"type": "array", "items": {"enum": [1, True]}, "minItems": 2, "maxItems": 2}
    kinds = [{"regex": "[a-c]{9}"}, {"ebnf": 'root ::= "y" | "n"'}, {"json_schema": schema}]
    body = {"text": ["a"] * 3, "sampling_params": [k | {"n": 2, "ignore_eos": True} for k in kinds]}
    texts = [each["text"] for each in real.http.post("/generate", json=body).json()]
    assert all(re.fullmatch("[a-c]{9}", text) for text in texts[:2])
    assert set(texts[2:4]) <= {"y", "n"}
    assert [json.loads(text) for text in texts[4:]] == [[1, 1]] * 2
    body = {"prompt": "a", "regex": "é{3}", "stream": True}
    choices = [each["choices"][0] for each in events(real.http.post("/v1/completions", json=body))]
    assert "".join(each["text"] for each in choices) == "ééé"
    assert choices[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("sampling", "reason"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a" * (2**20 + 1)}, "1,048,576"),
        ({"regex": "a", "ebnf": "b"}, "only one"),
    ],
)
def test_a_bad_grammar_is_refused_before_a_stream_begins(real, sampling, reason):
    body = {"text": "a", "sampling_params": sampling, "stream": True}
    error = error_of(real.http.post("/generate", json=body), 400)
    assert error["param"] in sampling
    assert reason in error["message"]


def test_a_grammar_that_proves_too_complex_part_way_is_the_requests_fault(real):
    ambiguous = "root ::= " + "".join(f'"a" root "{end}"? | ' for end in range(40)) + '"a"'
    favour_a = {str(real.generate("a", regex="a")["output_ids"][0]): 100}
    body = {"prompt": "a", "ebnf": ambiguous, "max_tokens": 400, "logit_bias": favour_a}
    error = error_of(real.http.post("/v1/completions", json=body), 400)
    assert error["param"] == "ebnf"
    assert re.match(r"The grammar in ebnf failed after [1-9]\d* tokens: .+", error["message"])
    assert real.generate("a", regex="ok")["text"] == "ok"


def test_the_grammar_process_is_replaced_if_it_dies_and_ends_with_the_front(tiny_folder):
    def grammar_process():
        assert server.generate("a", regex="ok")["text"] == "ok"
        children = psutil.Process(server.process.pid).children()
        (child,) = (each for each in children if "grammar" in " ".join(each.cmdline()))
        return child

    with ServerProcess(tiny_folder, "--device", "cpu") as server:
        server.wait_settled()
        (first := grammar_process()).kill()
        wait_for(lambda: not first.is_running())
        second = grammar_process()
    wait_for(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)

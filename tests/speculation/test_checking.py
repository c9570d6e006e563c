"""Whatever is drafted, the output is that of a step for each token, bit for bit."""

from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from tests.support import adapters, engine
from tests.support.devices import TorchDevice
from tests.support.engine import run
from tests.support.grammars import Grammars, ebnf
from tests.support.models import reference_logprobs
from tests.support.speculation import (
    CONFIG,
    Oracle,
    assert_same_with_drafts,
    core_with,
    mixed_requests,
    said,
    tokens,
)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_way_of_sampling(plan, asynchronous):
    loaded = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), **CONFIG)
    assert_same_with_drafts(loaded, mixed_requests(), chunked_prefill_size=9)


def test_torchs_operators(plan):
    loaded = engine.load(plan, on=TorchDevice(), **CONFIG)
    assert_same_with_drafts(loaded, mixed_requests(max_new_tokens=25)[:4], tokens)


def test_short_of_pages_and_of_states(plan):
    loaded = engine.load(plan, max_total_tokens=160, **CONFIG)
    slots = min(loaded.state_slots, 6)
    core = assert_same_with_drafts(loaded, mixed_requests(), state_slots=slots)
    assert core.stats().preemptions
    if slots:
        assert not core.scheduler.states._ref_counts


def test_a_rejected_token_leaves_nothing_in_the_cache(plan):
    loaded, requests = engine.load(plan, **CONFIG), mixed_requests()[:3]
    core = assert_same_with_drafts(loaded, requests)
    turns = [engine.request(id, [*own, 5]) for id, own in core._drafter.truth.items()]
    core._drafter.plan = lambda load: [0] * len(load.sequences)
    outputs = run(core, turns)
    assert all(own[0].cached_tokens >= 32 for own in outputs)
    assert said(outputs) == said(engine.generate(loaded, *turns))


def test_grammars(tiny_folder):
    plan = engine.plan_for(tiny_folder)
    grammars = Grammars(tiny_folder, plan)
    try:
        for asynchronous in (False, True):
            loaded = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), **CONFIG)
            assert_same_with_drafts(loaded, grammars.mixed())
    finally:
        grammars.close()


def test_a_grammars_limit_ends_a_reply_only_if_the_reply_meets_it(tiny_folder):
    plan = engine.plan_for(tiny_folder)
    loaded, grammars = engine.load(plan, **CONFIG), Grammars(tiny_folder, plan)
    rules = [f'r{i} ::= "q" r{i} "z{i}" | "y"' for i in range(2500)]
    rules += [
        'root ::= "aaaa" ("d" | "X" big)',
        "big ::= " + " | ".join(r.split()[0] for r in rules),
    ]
    guess = grammars.tokenizer.encode("aaaaXqq")
    try:
        grammar = grammars.compile(ebnf("\n".join(rules)))
        for letter, finish in (("d", "stop"), ("X", "grammar")):
            bias = ((grammars.tokenizer.encode(letter)[0], 50.0),)
            request = grammars.request(0, grammar, logit_bias=bias)
            oracle = Oracle([], [], wrong=0)
            oracle.truth, oracle.plan = {0: request.prompt + guess}, lambda load: [5]
            outputs = run(core_with(loaded, oracle), [request])
            assert outputs[0][-1].finish == finish
            assert said(outputs) == said(engine.generate(loaded, request))
    finally:
        grammars.close()


def test_a_draft_leaves_the_last_pages_to_others(tiny_folder):
    loaded = engine.load(engine.plan_for(tiny_folder), max_total_tokens=48, **CONFIG)
    first = engine.request(0, range(10), max_new_tokens=14)
    requests = [first, engine.request(1, range(50, 61), max_new_tokens=7)]
    oracle = Oracle(requests, engine.generate(loaded, *requests), wrong=1)
    oracle.plan = lambda load: [5] * len(load.sequences)
    run(core := core_with(loaded, oracle), requests)
    assert core.stats().drafts.drafted and not core.stats().preemptions


def test_adapters(tiny, tiny_folder, tmp_path, inference_mode):
    tuned = {
        name: adapters.tune(tiny, tmp_path / name, ord(name), r=4, target_modules="all-linear")
        for name in "ab"
    }
    loaded = adapters.load(tiny_folder, tuned, **CONFIG)
    requests = [replace(each, adapter=each.id % 3) for each in mixed_requests()]
    assert_same_with_drafts(loaded, requests, adapter_slots=3)


def test_a_draft_is_checked_in_one_replay(plan):
    loaded, request = engine.load(plan, **CONFIG), engine.request(0, range(9), max_new_tokens=40)
    oracle = Oracle([request], engine.generate(loaded, request), wrong=0)
    oracle.plan = lambda load: [5]
    graphs, rows = loaded.runner.graphs, []
    graph = graphs.captured[64]
    graphs.captured[64] = graph._replace(replay=lambda n: rows.append(n) or graph.replay(n))
    run(core_with(loaded, oracle), [request])
    assert rows == [1, *[6] * 6, 2]  # the first decode is timed before anything is drafted


def test_sampling_keeps_the_models_distribution(tiny, tiny_folder):
    """The draft is always the likeliest token, which a careless check would favour."""
    prompt, count, temperature = [3, 4, 5], 1500, 0.5
    # A bias that leaves four tokens lets transformers give the exact chances of each pair.
    allowed = [10, 11, 12, 13]
    exact = Counter()

    def add(path, chance):
        logprobs = reference_logprobs(tiny, prompt + path)[-1, allowed]
        for token, p in zip(allowed, (logprobs / temperature).softmax(0).tolist(), strict=True):
            if len(path) < 3:
                add([*path, token], chance * p)
            else:
                exact[path[2], token] += chance * p

    add([], 1)
    likeliest = list(max(exact, key=exact.get))
    bias = tuple((token, 100.0) for token in allowed)
    options = {
        "temperature": temperature,
        "logit_bias": bias,
        "max_new_tokens": 5,
        "logprobs": None,
    }
    requests = [engine.request(id, prompt, seed=id, **options) for id in range(count)]
    oracle = Oracle([], [])
    oracle.plan = lambda load: [2 * (len(each.tokens) == 5) for each in load.sequences]
    oracle.draft = lambda load, lengths: [likeliest[:n] for n in lengths]
    core = core_with(engine.load(engine.plan_for(tiny_folder), **CONFIG), oracle)
    seen = Counter(tuple(own[2:4]) for own in tokens(run(core, requests)))
    drafts = core.stats().drafts
    assert drafts.drafted > 1.9 * count and 0.1 < drafts.accepted / drafts.drafted < 0.9
    chi_square = sum((seen[pair] - count * p) ** 2 / (count * p) for pair, p in exact.items())
    assert torch.special.gammaincc(torch.tensor(15 / 2), torch.tensor(chi_square / 2)) > 0.001

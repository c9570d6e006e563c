"""Thinking budgets in the engine, with a model whose weights are random."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from server.frontend.grammar.constraint import Constraint
from server.frontend.thinking import make_budget
from tests.simulator import CUDA
from tests.support import engine
from tests.support.grammars import PATTERN, Grammars
from tests.support.speculation import CONFIG, assert_same_with_drafts, tokens


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


@pytest.fixture(scope="module")
def grammars(tiny_folder, plan):
    yield (grammars := Grammars(tiny_folder, plan))
    grammars.close()


@pytest.fixture(scope="module")
def budgeted(plan, grammars):
    def budgeted(id, max_tokens, grammar=None, *, is_open=True, **sampling):
        budget = make_budget(grammars.tokenizer, plan.config.vocab_size, max_tokens, is_open)
        options = {"max_new_tokens": 90 if grammar else 30} | sampling
        stop = {} if grammar else {"stop_token_ids": ()}
        return replace(grammars.request(id, grammar, **options, **stop), thinking_budget=budget)

    return budgeted


@pytest.fixture(scope="module")
def mixed(grammars, budgeted):
    answer = grammars.compile(Constraint("regex", PATTERN, "regex", reasoning_end="</think>"))
    requests = [budgeted(id, 4 * id, answer if id % 2 else None) for id in range(6)]
    return [*requests, grammars.request(6, None)]


def check(grammars, request, reply):
    if (budget := request.thinking_budget) is None:
        return
    end = list(budget.end_token_ids)
    start = next(at for at in range(len(reply)) if reply[at : at + len(end)] == end)
    answer = grammars.tokenizer.decode(reply[start + len(end) :])
    if request.grammar:  # It lets the reasoning finish a character first.
        assert budget.max_tokens <= start <= budget.max_tokens + 3
        assert re.fullmatch(PATTERN, answer.lstrip())
    else:
        assert start == budget.max_tokens and len(reply) == request.sampling.max_new_tokens


@pytest.mark.parametrize("asynchronous", [False, True])
def test_preemption_drafts_and_running_ahead_change_no_reply(plan, grammars, mixed, asynchronous):
    roomy = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), **CONFIG)
    expected = tokens(engine.generate(roomy, *mixed))
    for request, reply in zip(mixed, expected, strict=True):
        check(grammars, request, reply)
    assert_same_with_drafts(roomy, mixed)
    tight = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), max_total_tokens=176)
    scheduler = engine.scheduler_for(tight, chunked_prefill_size=24)
    assert tokens(engine.generate(tight, *mixed, scheduler=scheduler)) == expected
    assert scheduler.stats().preemptions


def test_a_gpu_waits_for_a_token_only_at_the_end_of_the_budget(plan, grammars, budgeted, simulator):
    """The simulator fails the test at any race."""
    core, request = engine.core_for(engine.load(plan, **CUDA)), budgeted(0, 3, max_new_tokens=14)
    waits, step_with_masks = [], core._step_with_masks
    core._step_with_masks = lambda *inputs: (waits.append(1), step_with_masks(*inputs))[1]
    check(grammars, request, *tokens(engine.run(core, [request])))
    assert len(waits) == len("</think>") + 1


@pytest.mark.parametrize(
    ("start", "is_open", "is_cut"),
    [("a</think>b", True, False), ("a<think>", False, False), ("\n<think>", False, True)],
)
def test_only_open_reasoning_is_cut(plan, grammars, budgeted, start, is_open, is_cut):
    grammar = grammars.compile(
        Constraint("regex", f"{start}(</think>)?x{{20}}(</think>)?", "regex")
    )
    favour_x = ((grammars.tokenizer.encode("x")[0], 100.0),)
    request = budgeted(0, len(start), grammar, is_open=is_open, logit_bias=favour_x)
    (reply,) = tokens(engine.generate(engine.load(plan), request))
    assert grammars.tokenizer.decode(reply).startswith(start + "</think>" * is_cut + "x")


def test_a_tag_is_found_however_the_model_spells_it(grammars):
    backend = type(grammars.tokenizer.backend).from_str(grammars.tokenizer.backend.to_str())
    spelling = ["so.</", "thi", "nk>Yes"]
    backend.add_tokens([*spelling, "</think>"])
    budget = make_budget(dataclasses.replace(grammars.tokenizer, backend=backend), 999, 1, True)
    assert budget.end_token_ids == (backend.token_to_id("</think>"),)
    assert "</think>" in budget.spell([*map(backend.token_to_id, spelling)])

"""Sampling under grammars: a real grammar process, and a model whose weights are random."""

import asyncio
import signal
import time

import pytest

from server.errors import UnavailableError
from tests.simulator import CUDA
from tests.support import engine
from tests.support.grammars import Grammars, ebnf


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


@pytest.fixture(scope="module")
def grammars(tiny_folder, plan):
    yield (grammars := Grammars(tiny_folder, plan))
    grammars.close()


def tokens(outputs):
    return [output.token for output in outputs]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_batches_preemption_and_running_ahead_change_no_reply(plan, grammars, asynchronous):
    requests, roomy = grammars.mixed(), engine.load(plan)
    alone = [engine.generate(roomy, request)[0] for request in requests]
    for request, outputs in zip(requests, alone, strict=True):
        grammars.check(request, outputs)
    tight = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), max_total_tokens=288)
    scheduler = engine.scheduler_for(tight, chunked_prefill_size=24)
    together = engine.generate(tight, *requests, scheduler=scheduler)
    assert scheduler.stats().preemptions
    assert [*map(tokens, together)] == [*map(tokens, alone)]


def test_a_gpu_has_the_next_step_before_the_host_waits_for_a_mask(plan, grammars, simulator):
    """The simulator fails the test at any race."""
    loaded, events = engine.load(plan, **CUDA), []
    replay = loaded.runner.graphs.run
    loaded.runner.graphs.run = lambda *inputs: (events.append("model"), replay(*inputs))[1]
    scheduler = engine.scheduler_for(loaded)
    finish = scheduler.finish
    scheduler.finish = lambda results: (events.append("finish"), finish(results))[1]
    requests = [grammars.request(0, grammars.regex, top_k=9), grammars.request(1, None)]
    outputs = engine.generate(loaded, *requests, scheduler=scheduler)
    grammars.check(requests[0], outputs[0])
    assert events[:6] == ["model", "finish"] * 3  # the prompts' step, before these, has no graph


@pytest.mark.parametrize(
    "sampling",
    [
        {"min_new_tokens": 100},
        {"temperature": 1e6},
        {"logit_bias": ((0, 100.0),), "repetition_penalty": 1e-38},
        {"temperature": 0, "repetition_penalty": 1e-38},
    ],
)
def test_no_parameter_outweighs_a_grammar(plan, grammars, sampling):
    request = grammars.request(3, grammars.regex, **sampling)
    grammars.check(request, *engine.generate(engine.load(plan), request))


def test_a_dead_grammar_process_fails_only_its_own_sequences(
    tiny_folder, plan, grammars, inference_mode
):
    doomed, core = Grammars(tiny_folder, plan), engine.core_for(engine.load(plan))
    requests = [
        grammars.request(id, g) for id, g in enumerate([doomed.regex, None, grammars.regex])
    ]
    outputs = [[], [], []]
    for request in requests:
        core.scheduler.submit(request)
    while core.scheduler.has_work:
        for output in core.step():
            outputs[output.id].append(output)
        if len(outputs[0]) == 2:
            doomed.close()
    assert outputs[0][-1].finish == "error"
    assert "has ended" in outputs[0][-1].message
    assert outputs[1][-1].finish in ("stop", "length")
    grammars.check(requests[2], outputs[2])


@pytest.mark.parametrize("waiting_for", ["a compile", "masks"])
def test_a_stopped_grammar_process_is_killed(tiny_folder, plan, monkeypatch, waiting_for):
    stopped, loaded = Grammars(tiny_folder, plan), engine.load(plan)
    stopped.process.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr("server.frontend.grammar.client._PING_INTERVAL_S", 0.02)
    started = time.monotonic()
    if waiting_for == "masks":
        requests = stopped.request(0, stopped.regex), stopped.request(1, None)
        held, free = stopped.runner.run(asyncio.to_thread(engine.generate, loaded, *requests))
        assert "stopped answering" in held[-1].message
        assert free[-1].finish in ("stop", "length")
    else:
        with pytest.raises(UnavailableError, match="stopped answering"):
            stopped.compile(ebnf('root ::= "a"'))
    assert time.monotonic() - started < 10
    assert (stopped.process.is_closed, stopped.process.process.poll()) == (True, -signal.SIGKILL)
    stopped.close()


def test_a_new_connection_takes_a_sequence_up_where_it_was(plan, grammars, inference_mode):
    core, request = engine.core_for(engine.load(plan)), grammars.request(0, grammars.regex)
    core.scheduler.submit(request)
    outputs = []
    while core.scheduler.has_work:
        outputs += core.step()
        core._mask_client._connections.clear()
    grammars.check(request, outputs)

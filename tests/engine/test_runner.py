"""Whole steps: what the device keeps between them, and how it and the host take turns."""

import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from launcher.worker import kv_pool
from server.engine.runner import request_state_bytes
from tests.simulator import CUDA
from tests.support import engine

pytestmark = pytest.mark.usefixtures("inference_mode")

SETTINGS = [
    {"logprobs": None},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "logprobs": None},
    {"temperature": 1, "top_p": 0.8, "repetition_penalty": 1.05, "logprobs": 5},
    {"temperature": 1, "min_p": 0.1, "frequency_penalty": 1, "presence_penalty": 1},
    {"logit_bias": ((3, 9.0),), "stop_token_ids": (3,), "min_new_tokens": 30},
    {"prompt_logprobs_from": 1, "logprobs": 2},
]


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


def requests(settings):
    return [
        engine.request(id, [*range(5 + 6 * id), id], max_new_tokens=20, seed=id, **each)
        for id, each in enumerate(settings)
    ]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_device_counts_each_sampled_token_for_the_penalties(plan, tiny, asynchronous):
    prompt, biases = [4, 9, 4, 200], {0: 4.0, 9: 5.0, 17: 5.0}
    request = engine.request(
        0,
        prompt,
        max_new_tokens=60,
        repetition_penalty=1.1,
        presence_penalty=-0.4,
        frequency_penalty=0.3,
        logit_bias=tuple(biases.items()),
    )
    loaded = engine.load(plan, on=engine.cpu(asynchronous=asynchronous))
    engine.generate(loaded, engine.request(0, range(99), presence_penalty=1))  # at the same index
    (outputs,) = engine.generate(loaded, request)
    tokens = [output.token for output in outputs]
    assert 3 < len(set(tokens)) < len(tokens)

    every_step = tiny(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
    for step, (output, logits) in enumerate(zip(outputs, every_step, strict=False)):
        unedited = float(logits.log_softmax(0)[output.token])
        assert output.logprobs.logprob == pytest.approx(unedited, abs=1e-4)
        for token in {*prompt, *tokens[:step]}:
            logits[token] *= 1 / 1.1 if logits[token] > 0 else 1.1
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= -0.4 + 0.3 * count
        logits[list(biases)] += torch.tensor(list(biases.values()))
        assert output.token == logits.argmax()


def test_the_pool_leaves_room_for_the_state_of_running_requests(plan):
    def pool_bytes(max_running_requests):
        config = engine.replace(
            engine.CONFIG, max_running_requests=max_running_requests, mem_fraction_static=0.01
        )
        tokens = kv_pool.size_pool(plan, config, 0, engine.cpu())
        return tokens * plan.spec().kv_bytes_per_token(plan.dtype)

    context, vocab = plan.config.max_positions, plan.config.vocab_size
    state = request_state_bytes(4000, context, vocab) - request_state_bytes(1, context, vocab)
    assert pool_bytes(1) - pool_bytes(4000) == pytest.approx(state, rel=0.01)


def test_the_state_takes_the_memory_that_is_counted(plan, simulator):
    def used(max_running_requests):
        before = simulator.used
        kept.append(
            loaded := engine.allocate(plan, **CUDA, max_running_requests=max_running_requests)
        )
        sizes = max_running_requests, loaded.allocation.context_length, plan.config.vocab_size
        return simulator.used - before - request_state_bytes(*sizes)

    kept = []
    assert used(8) == used(1000)


@pytest.mark.parametrize(
    "settings", [SETTINGS[:1], SETTINGS[1:2], SETTINGS], ids=["greedy", "qwen3", "all"]
)
def test_a_step_has_one_upload_and_one_read_back_and_waits_once(plan, simulator, settings):
    core = engine.core_for(engine.load(plan, **CUDA), chunked_prefill_size=24)
    for request in requests(settings):
        core.scheduler.submit(request)
    assert core.step() is None
    for _ in range(18):  # chunks, admissions and decodes, some onto a new page
        with simulator.counting() as counts:
            core.step()
        assert (counts.uploads, counts.read_backs, len(counts.blocking)) == (1, 1, 1)


def test_a_step_is_launched_before_the_last_is_read(plan, simulator):
    loaded, events = engine.load(plan, **CUDA), []
    launch, sample = loaded.runner.launch, loaded.runner.sample

    def checked_launch(batch):
        with simulator.counting() as counts:
            outputs = launch(batch)
        assert not counts.blocking
        return outputs

    def recording_sample(outputs, masks):
        with simulator.counting() as counts:
            step = sample(outputs, masks)
        assert not counts.blocking
        events.append(f"launch {(position := outputs.inputs.rows[0].position)}")
        return SimpleNamespace(wait=lambda: (events.append(f"read {position}"), step.wait())[1])

    loaded.runner.launch, loaded.runner.sample = checked_launch, recording_sample
    engine.generate(loaded, engine.request(0, [5], max_new_tokens=3))
    assert events == ["launch 0", "launch 1", "read 0", "launch 2", "read 1", "read 2"]


def test_running_ahead_changes_no_output(plan, simulator):
    """The simulator fails the test at any race."""

    def run(*, ahead):
        loaded = engine.load(plan, **CUDA | {"max_total_tokens": 128})
        loaded.runner.is_asynchronous = ahead
        scheduler = engine.scheduler_for(loaded, chunked_prefill_size=24)
        outputs = engine.generate(loaded, *requests(SETTINGS), scheduler=scheduler)
        assert scheduler.stats().preemptions and scheduler.stats().prefix_hit_tokens
        return [[(output.token, output.finish) for output in each] for each in outputs]

    assert run(ahead=True) == run(ahead=False)


def test_the_engine_imports_no_torch():
    script = (
        "import importlib, pkgutil, sys, server.engine\n"
        "for module in pkgutil.walk_packages(server.engine.__path__, 'server.engine.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "server.engine.speculation.runner" in modules
    assert not modules & {"torch", "numpy"}

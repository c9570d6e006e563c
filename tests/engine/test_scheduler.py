import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

from launcher import wiring
from launcher.settings.device_defaults import apply_device_defaults
from launcher.settings.fields import Settings
from server.core.sampler import MAX_PROCESSED_REQUESTS
from server.engine.batch import IN_FLIGHT
from tests.support import engine
from tests.support.scheduling import Script, check_random_traffic


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    "seed", [0, 1, 5, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 3, 4))]
)
def test_random_traffic_on_a_tiny_pool(plan, seed, asynchronous):
    check_random_traffic(plan, seed, asynchronous)


@pytest.mark.parametrize("run_ahead", [False, True])
def test_only_running_ahead_spends_a_step_past_a_stop_token(run_ahead):
    script = Script(run_ahead=run_ahead)
    (output,) = script.run(engine.request(0, [1, 2], stop_token_ids=(7,)))
    assert output.finish == "stop"
    assert [batch.rows[0].tokens for batch in script.batches[1:]] == [[IN_FLIGHT]] * run_ahead


def test_no_step_is_spent_past_the_maximum_length():
    script = Script(run_ahead=True)
    assert len(script.run(engine.request(0, [1, 2], max_new_tokens=3))) == 3
    assert script.steps == [[2], [1], [1]]


def test_running_ahead_does_not_compute_a_shared_prompt_twice():
    for run_ahead in (False, True):
        script = Script(run_ahead=run_ahead)
        outputs = script.run(*(engine.request(id, range(65), max_new_tokens=1) for id in (0, 1)))
        assert [output.cached_tokens for output in outputs] == [0, 64]


def test_a_decode_batch_does_not_grow_with_the_history_or_the_settings():
    script = Script(4096, chunked_prefill_size=40000)
    biases = tuple((token, 1.0) for token in range(1000))
    options = {"repetition_penalty": 1.1, "logit_bias": biases, "max_new_tokens": 40}
    script.run(engine.request(0, range(32000), **options))
    assert max(len(msgpack.encode(batch)) for batch in script.batches[1:]) < 100


def test_whole_prompts_are_never_cut_and_a_step_is_still_bounded():
    settings = apply_device_defaults(Settings(device="cpu", chunked_prefill_size=-1))
    config = wiring.rank_config(settings, 0, 0)
    script = Script(
        256,
        chunked_prefill_size=config.chunked_prefill_size,
        disable_chunked_prefill=config.disable_chunked_prefill,
    )
    sizes = [1000, 100, 100, 100, 100]
    script.run(*(engine.request(i, [i] * size, max_new_tokens=1) for i, size in enumerate(sizes)))
    assert script.steps == [[1000], [100, 100, 100], [100]]


def test_a_request_with_a_penalty_waits_for_room_for_its_state():
    count = MAX_PROCESSED_REQUESTS + 2
    script = Script(1024, max_running_requests=1024, chunked_prefill_size=4096)
    penalties = [0] + [1] * (count - 1)
    script.run(
        *(
            engine.request(i, [i], presence_penalty=p, max_new_tokens=1)
            for i, p in enumerate(penalties)
        )
    )
    assert [len(step) for step in script.steps] == [count - 1, 1]
    processed = [r for b in script.batches for r in b.new_requests if r.sampling.presence_penalty]
    assert max(request.index for request in processed) < MAX_PROCESSED_REQUESTS


def test_a_long_prompt_does_not_stall_a_stream():
    script = Script()
    script.scheduler.submit(engine.request(0, [1, 2]))
    script.step()
    script.scheduler.submit(engine.request(1, range(80)))
    assert [[o.id for o in script.step()] for _ in range(3)] == [[0], [0], [0, 1]]
    assert script.steps[1:] == [[1, 32], [1, 32], [1, 16]]


def test_a_cached_prefix_is_not_run_again_until_it_is_flushed():
    script, cached = Script(chunked_prefill_size=100), []
    for id in range(3):
        if id == 2:
            script.scheduler.flush()
        script.scheduler.submit(engine.request(id, range(64), max_new_tokens=1))
        cached += [output.cached_tokens for output in script.step()]
    assert cached == [0, 63, 0]
    assert script.steps == [[64], [1], [64]]


def test_a_hit_reaches_into_a_page_as_far_as_the_tokens_agree():
    script = Script(chunked_prefill_size=100)
    prompts = {0: [*range(40)], 37: [*range(37), 0, 0], 40: [*range(40), 7, 7], 5: [*range(5), 9]}
    for hit, prompt in prompts.items():
        script.scheduler.submit(engine.request(hit, prompt, max_new_tokens=1))
        assert script.step()[0].cached_tokens == hit


def test_the_same_page_after_another_beginning_is_no_hit():
    script = Script(chunked_prefill_size=100)
    for id in range(2):
        script.scheduler.submit(engine.request(id, [id] * 16 + [5] * 40, max_new_tokens=1))
        assert script.step()[0].cached_tokens == 0


@pytest.mark.parametrize("asynchronous", [False, True])
@torch.inference_mode()
def test_logits_that_are_not_finite_fail_only_their_request(plan, asynchronous):
    loaded = engine.load(plan, on=engine.cpu(asynchronous=asynchronous))
    loaded.runner.model.embed[42].fill_(torch.nan)
    requests = engine.request(0, [1, 42], temperature=1, top_p=0.5), engine.request(1, [1, 2])
    (failed,), fine = engine.generate(loaded, *requests)
    assert (failed.finish, failed.token) == ("error", None)
    assert "not finite" in failed.message
    assert fine[-1].finish == "length"
    scoring = engine.request(2, [1, 42, 3], prompt_logprobs_from=1, max_new_tokens=0)
    assert engine.generate(loaded, scoring)[0][0].finish == "error"


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({}, [1, 3, 0, 4, 2]),
        ({"schedule_low_priority_values_first": True}, [2, 0, 4, 1, 3]),
        ({"scheduling_policy": "priority"}, [2, 0, 4, 1, 3]),
    ],
)
def test_the_queue_is_in_order_of_priority_and_then_of_arrival(settings, order):
    config = wiring.rank_config(apply_device_defaults(Settings(device="cpu", **settings)), 0, 0)
    script = Script(max_running_requests=1, low_priority_first=config.low_priority_first)
    requests = [
        replace(engine.request(id, [id], max_new_tokens=1), priority=priority)
        for id, priority in enumerate([0, 5, -(2**63), 5, 0])
    ]
    assert [output.id for output in script.run(*requests)] == order


def test_the_lowest_priority_gives_up_its_pages_though_it_came_first():
    script = Script(4)
    script.scheduler.submit(engine.request(0, [1], max_new_tokens=60))
    script.step()
    outputs = script.run(replace(engine.request(1, [2], max_new_tokens=60), priority=1))
    assert [output.id for output in outputs if output.finish] == [1, 0]
    assert script.scheduler.stats().preemptions == 1


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("length", [9, 41])  # part of a page is shared too
def test_only_requests_with_the_same_salt_share_a_prefix(run_ahead, length):
    script, cached = Script(run_ahead=run_ahead), []
    for id, salt in enumerate(["a", "b", "", "a", ""]):
        request = replace(engine.request(id, range(length), max_new_tokens=1), cache_salt=salt)
        cached.append(script.run(request)[0].cached_tokens)
    assert cached == [0, 0, 0, length - 1, length - 1]

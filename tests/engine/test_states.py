"""Slots of recurrent state: which prompts are hits, and that no traffic changes an answer."""

import pytest
from msgspec.structs import replace

from launcher.worker.kv_pool import PoolSizes, size_pool
from server.errors import LaunchError
from tests.support import engine
from tests.support.buffers import to_tensors
from tests.support.models import save_model, tiny_hybrid
from tests.support.scheduling import Script, check_random_traffic


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return engine.plan_for(save_model(tiny_hybrid(), tmp_path_factory.mktemp("hybrid")))


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("seed", "slots"),
    [
        (0, 4),
        *(pytest.param(*p, marks=pytest.mark.exhaustive) for p in enumerate([16, 3, 5, 8, 4], 1)),
    ],
)
def test_random_traffic_with_few_slots(plan, seed, slots, asynchronous):
    scheduler = check_random_traffic(plan, seed, asynchronous, state_slots=slots)
    scheduler.flush()
    assert len(set(scheduler.states._free)) == len(scheduler.states._free) == slots


def hit(script, prompt, max_new_tokens=1, **fields):
    request = engine.request(0, prompt, max_new_tokens=max_new_tokens)
    return script.run(replace(request, **fields))[0].cached_tokens


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_chats_next_turn_is_a_hit_whether_or_not_it_repeats_the_reply(run_ahead):
    script, prompt = Script(run_ahead=run_ahead, state_slots=6), [*range(100, 166)]
    assert hit(script, prompt, 50) == 0
    assert hit(script, prompt + [7] * 50 + [1, 2, 3]) == 112
    # A template may drop the reasoning, and the tokens that opened it.
    assert hit(script, prompt[:-4] + [9] * 20) == 48


def test_a_shared_beginning_is_a_hit_once_two_prompts_have_parted_there():
    script = Script(state_slots=8)
    assert [hit(script, [*range(40)] + [user] * 60) for user in range(3)] == [0, 0, 32]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_samples_of_one_prompt_compute_it_once(run_ahead):
    script = Script(run_ahead=run_ahead, state_slots=8)
    outputs = script.run(*(engine.request(id, range(90), max_new_tokens=1) for id in range(3)))
    assert [output.cached_tokens for output in outputs] == [0, 80, 80]


def test_the_least_recently_used_snapshot_goes_first():
    script = Script(state_slots=3)
    assert [hit(script, [user] * 30) for user in (0, 1, 0, 2, 0, 1)] == [0, 0, 16, 0, 16, 0]


def test_a_long_reply_keeps_one_snapshot_and_leaves_the_others():
    script = Script(state_slots=5)
    hit(script, [1] * 30)
    hit(script, [2] * 30, 300)
    assert hit(script, [1] * 30) == 16


def test_a_salt_or_a_flush_keeps_a_snapshot_from_a_prompt():
    script = Script(state_slots=8)
    assert [hit(script, range(30), cache_salt=salt) for salt in "aba"] == [0, 0, 16]
    script.scheduler.flush()
    assert hit(script, range(30), cache_salt="a") == 0


def test_requests_wait_for_a_slot():
    script = Script(state_slots=2)
    outputs = script.run(*(engine.request(id, [id], max_new_tokens=40) for id in range(5)))
    assert sum(output.finish == "length" for output in outputs) == 5
    assert max(map(len, script.steps)) == 2


@pytest.mark.parametrize("memory", [1 << 19, 1 << 20, 1 << 26])
def test_the_pool_and_the_states_fill_the_budget_together(plan, memory):
    config = replace(engine.CONFIG, host_memory=memory, mem_fraction_static=1.0, context_length=64)
    tokens, sizes = size_pool(plan, config, 0, engine.cpu()), PoolSizes(plan, config)
    runner = engine.allocate(plan, max_total_tokens=tokens).runner
    assert (
        0.7 * memory
        < sum(cache.nbytes for cache in to_tensors(runner.caches))
        == sizes.nbytes(tokens)
    )
    assert sizes.nbytes(tokens) <= memory


def test_too_little_memory_for_the_states_is_refused(plan):
    config = replace(engine.CONFIG, host_memory=1 << 18, mem_fraction_static=1.0, context_length=64)
    with pytest.raises(LaunchError, match="--max-running-requests 8 takes 3"):
        size_pool(plan, config, 0, engine.cpu())

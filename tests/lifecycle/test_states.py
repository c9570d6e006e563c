"""Seeded random walks over the table of states, and over the real supervisor with fake ranks."""

import asyncio
import random
from contextlib import suppress
from functools import partial

import pytest

from launcher import Settings
from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.pool.pool import ModelPool
from launcher.lifecycle.states import FINAL_STATES, TABLE, Event, State, StateMachine
from launcher.lifecycle.supervisor import Supervisor
from launcher.settings.device_defaults import apply_device_defaults
from launcher.wiring import pool_options, start_options
from server.core.protocol import EngineStats, Output, Sampling, StepResult, Submit
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import Admission

ENDINGS = {Event.STOP, Event.FAIL, Event.HANG}
WEIGHTS = {Event.VERIFIED: "verified", Event.ENGINE_IDLE: "none", Event.UNLOAD: "none"}


def test_walks_reach_every_transition_and_keep_the_rules():
    rng, taken = random.Random(0), set()
    for _ in range(4000):
        machine, weights, stopping = StateMachine(lambda: None), "none", False
        for _ in range(16):
            before, events = machine.state, list(machine.row.transitions)
            (event,) = rng.choices(events, [1 if event in ENDINGS else 6 for event in events])
            machine.apply(event)
            taken.add((before, event))
            row = machine.row
            weights = WEIGHTS.get(event, weights)
            stopping |= event in ENDINGS or event is Event.DRAIN

            assert (row.public in ("draining", "failed")) == stopping
            assert (row.operations is Admission.REFUSE) == stopping
            if row.sequences is Admission.ADMIT or row.status == "ready":
                assert weights == "verified"
                assert row.requests is Admission.ADMIT or machine.can(Event.UNLOAD)
            elif row.public == "ready":
                assert (weights, row.sequences) == ("none", Admission.REFUSE)
                assert row.requests is not Admission.ADMIT
            if event in (Event.UPDATE, Event.SLEEP, Event.WAKE):
                assert row.sequences is not Admission.ADMIT
            if event in ENDINGS or before in FINAL_STATES:
                assert {row.requests, row.sequences, row.operations} == {Admission.REFUSE}
            if TABLE[before].public == "failed":
                assert machine.state is before
    assert taken == {(state, event) for state in State for event in TABLE[state].transitions}


@pytest.mark.parametrize("state", State)
def test_any_state_can_end_and_held_work_waits_only_for_an_operation(state):
    row = TABLE[state]
    assert row.transitions.keys() >= ENDINGS
    if Event.LOAD in row.transitions and row.requests is Admission.HOLD:
        row = TABLE[row.transitions[Event.LOAD]]  # the held request starts that
    if Admission.HOLD in row:
        outcomes = row.transitions.keys() & {Event.VERIFIED, Event.ENGINE_IDLE, Event.GAVE_UP}
        assert outcomes
        assert all(Admission.HOLD not in TABLE[row.transitions[event]] for event in outcomes)


def test_an_event_that_the_table_lacks_is_an_error():
    with pytest.raises(RuntimeError, match=r"WAKE cannot happen in State\.STARTING"):
        StateMachine(lambda: None).apply(Event.WAKE)


class FakeRanks(RankGroup):
    """Answers at once, and notes each breach: a sequence that meets unverified weights, a commit
    with no storage, a hand-over between two shapes, or more in memory than there is room for."""

    def __init__(self, sizes=(1,), most=1, capacity=4):
        super().__init__([], 0)
        self.sizes, self.most, self.capacity = sizes, most, capacity
        self.allocated, self.verified, self.failures_left = set(), set(), 0
        self.running, self.violations, self.hand_overs = {}, [], 0

    async def call(self, slot, task, progress):
        if isinstance(task, m.Allocate | m.Commit | m.Release | m.HandOver):
            self._write(slot, task)
        await asyncio.sleep(0.001)
        if isinstance(task, m.Commit) and self.failures_left:
            self.failures_left -= 1
            raise LaunchError("The commit failed.")
        if isinstance(task, m.CheckValues):
            self.verified.add(slot)
        footprint = m.Footprint(self.sizes[slot], self.capacity, str(self.sizes[slot]))
        allocation = m.Allocation(context_length=64, kv_tokens=64, notes=[])
        return [m.Done(0, allocation, footprint=footprint)]

    def _write(self, slot, task):
        self.verified.discard(slot)
        self._check(slot not in self.running.values(), f"a sequence ran during {type(task)}")
        if isinstance(task, m.Allocate):
            self.allocated.add(slot)
        elif isinstance(task, m.Release):
            self.allocated.discard(slot)
        else:
            self._check(slot in self.allocated, f"{type(task)} with no storage")
        if isinstance(task, m.HandOver):
            self._check(self.sizes[slot] == self.sizes[task.slot], "two shapes in one storage")
            self.allocated ^= {slot, task.slot}
            self.hand_overs += 1
        self._check(len(self.allocated) <= self.most, "too many models")
        self._check(sum(self.sizes[s] for s in self.allocated) <= self.capacity, "out of memory")

    def _check(self, holds, breach):
        self.violations += [breach] * (not holds)

    def send_to_engine(self, slot, order):
        if isinstance(order, Submit):
            self.running[slot, order.id] = slot
            self._check(slot in self.verified, "a sequence met unverified weights")
            asyncio.get_running_loop().call_later(0.003, self._finish, slot, order.id)

    def _finish(self, slot, id):
        del self.running[slot, id]
        self.engines[slot].receive(StepResult([Output(id, finish="length")], EngineStats()))


async def generate_from(supervisor, tokenizing):
    """How the sequence finished, or None if the request was refused."""
    with suppress(UnavailableError):
        async with supervisor.use() as model:
            await asyncio.sleep(tokenizing)  # while the state moves on
            output = asyncio.Future()
            model.engine.submit([1], Sampling(max_new_tokens=1), output.set_result)
        return (await output).finish


async def operate(operation):
    with suppress(LaunchError, UnavailableError):
        await operation()


async def walk(rng, folder):
    settings = apply_device_defaults(Settings(model_path=folder, load_format="dummy", device="cpu"))
    options = start_options(settings, host_memory=8 << 30, rendezvous_port=0)
    supervisor = Supervisor(options, ranks := FakeRanks(), origin=0, pause_timeout=60)

    def generate():
        return generate_from(supervisor, rng.random() * 0.004)

    operations = [supervisor.sleep, supervisor.wake, lambda: supervisor.update_weights(str(folder))]
    clients = [asyncio.create_task(generate())]
    await supervisor.start([])
    drain_at = rng.randrange(60)
    for step in range(30):
        clients.append(asyncio.create_task(generate()))
        if rng.random() < 0.3:
            clients.append(asyncio.create_task(operate(rng.choice(operations))))
        if rng.random() < 0.1:
            ranks.failures_left += 1
        if step == drain_at:
            supervisor.drain()
        await asyncio.sleep(rng.random() * 0.005)
    await asyncio.wait_for(asyncio.gather(*clients), 60)  # no client is left waiting

    assert ranks.violations == []
    assert Admission.HOLD not in supervisor.machine.row
    serving = supervisor.machine.state in (State.SERVING, State.DRAINING)
    assert (await generate() == "length") == serving == bool(ranks.verified)
    await supervisor.close()
    assert await generate() is None


@pytest.mark.parametrize("seed", range(12))
def test_each_client_is_answered_and_only_by_verified_weights(seed, tiny_folder):
    asyncio.run(walk(random.Random(seed), tiny_folder))


def make_pool(folder, sizes, **settings):
    models = {f"model-{index}": folder for index in range(len(sizes))}
    given = Settings(models=models, load_format="dummy", device="cpu", **settings)
    options = pool_options(apply_device_defaults(given), host_memory=8 << 30, rendezvous_port=0)
    ranks = FakeRanks(sizes, options.max_loaded)
    return ModelPool(options, ranks, origin=0, pause_timeout=60), ranks


async def walk_a_pool(rng, folder):
    sizes = [rng.choice([1, 1, 2, 3]) for _ in range(rng.randint(1, 5))]
    limits = {"max_loaded_models": rng.randint(1, 3), "idle_timeout": rng.choice([None, 0.004])}
    pool, ranks = make_pool(folder, sizes, **limits)
    models = list(pool.models.values())
    clients = [asyncio.create_task(generate_from(models[-1], 0))]
    await pool.start([])
    drain_at = rng.randrange(100)
    for step in range(50):
        model = rng.choice(models)
        clients.append(asyncio.create_task(generate_from(model, rng.random() * 0.004)))
        if rng.random() < 0.2:
            update = partial(model.update_weights, str(folder))
            operations = [model.sleep, model.wake, pool.sleep, pool.wake, pool.wake, update]
            clients.append(asyncio.create_task(operate(rng.choice(operations))))
        if rng.random() < 0.05 and "ready" not in {each.status for each in models}:
            ranks.failures_left = 1
        if step == drain_at:
            pool.drain()
        await asyncio.sleep(rng.random() * 0.005)
    await asyncio.wait_for(asyncio.gather(*clients), 60)  # no client is left waiting

    ranks.failures_left = 0
    for model in models if drain_at >= 50 else ():
        await model.offer()
        assert await generate_from(model, 0) == "length"
    assert not pool.failure.done()
    assert ranks.violations == []
    await pool.close()
    assert [await generate_from(model, 0) for model in models] == [None] * len(models)


@pytest.mark.parametrize("seed", range(12))
def test_a_pool_answers_each_client_within_its_room(seed, tiny_folder):
    asyncio.run(walk_a_pool(random.Random(seed), tiny_folder))


def test_none_starves_when_busy_models_take_turns(tiny_folder):
    async def run():
        pool, ranks = make_pool(tiny_folder, [1, 1, 2], max_loaded_models=1)
        await pool.start([])

        async def client(model):  # with four of these, a model is never idle of its own accord
            while min(each.describe()["loads"] for each in pool.models.values()) < 3:
                assert await generate_from(model, 0.001) == "length"

        await asyncio.wait_for(asyncio.gather(*map(client, [*pool.models.values()] * 4)), 60)
        assert ranks.hand_overs and not ranks.violations
        await pool.close()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("sizes", "most", "asked", "left"),
    [
        ([1, 1, 1], 2, [1, 0, 2], {0, 2}),  # by count
        ([2, 2, 2], 3, [1, 0, 2], {0, 2}),  # by memory
        ([1, 3, 3], 3, [1, 2], {0, 2}),  # the oldest stays, since its going would not help
        ([2, 2, 4], 3, [1, 2], {2}),
    ],
)
def test_the_least_recently_used_makes_room(tiny_folder, sizes, most, asked, left):
    async def run():
        pool, ranks = make_pool(tiny_folder, sizes, max_loaded_models=most)
        await pool.start([])
        for index in asked:
            assert await generate_from(pool.models[f"model-{index}"], 0) == "length"
        assert (ranks.verified, ranks.allocated, ranks.violations) == (left, left, [])
        await pool.close()

    asyncio.run(run())


def test_an_idle_model_goes_before_an_older_one_that_is_in_use(tiny_folder):
    async def run():
        pool, ranks = make_pool(tiny_folder, [1, 1, 1], max_loaded_models=2)
        await pool.start([])
        first, *others = pool.models.values()
        async with first.use():
            for model in others:
                assert await generate_from(model, 0) == "length"
        assert ranks.verified == {0, 2}
        await pool.close()

    asyncio.run(run())

"""Seeded random walks over the table of states, and over the real lifecycle with fake ranks."""

import asyncio
import random
from contextlib import suppress
from functools import partial

import pytest

from launcher import Settings
from launcher.cluster.interface import Cluster, Run, Work
from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.model_set import ModelSet
from launcher.lifecycle.states import RULES, Event, State, StateMachine
from launcher.loading.phases import Phases
from launcher.loading.runner import GraphRunner
from launcher.loading.version import ModelVersion
from launcher.settings.device_defaults import apply_device_defaults
from launcher.tasks.timeline import Operation
from launcher.wiring import model_set_options
from server.core.protocol import EngineStats, Output, Sampling, StepResult, Submit
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import Admission

ENDINGS = [Event.STOP, Event.FAIL]
WEIGHTS_AFTER = {Event.VERIFIED: "verified", Event.IDLE: "none"}


def test_walks_reach_every_transition_and_keep_the_rules():
    rng, taken = random.Random(0), set()
    for _ in range(4000):
        machine, weights, stopping = StateMachine(lambda: None), "none", False
        for _ in range(16):
            before, events = machine.state, [*machine.rules.transitions] * 6
            event = rng.choice([*events, *ENDINGS, "drain"])
            machine.drain() if event == "drain" else machine.apply(event)
            taken.add((before, event))
            rules = machine.rules
            weights = WEIGHTS_AFTER.get(event, weights)
            stopping |= event in (*ENDINGS, "drain")

            assert (rules.public in ("draining", "failed")) == stopping
            assert (rules.operations is Admission.REFUSE) == stopping
            if Admission.ADMIT in (rules.requests, rules.sequences):
                assert weights == "verified"
            if event in (Event.UPDATE, Event.SLEEP, Event.WAKE, Event.EVICT):
                assert rules.requests is not Admission.ADMIT
            if event in ENDINGS or not RULES[before].transitions:
                assert {rules.requests, rules.sequences, rules.operations} == {Admission.REFUSE}
            if before is State.FAILED:
                assert machine.state is before
    assert taken >= {(state, event) for state in State for event in RULES[state].transitions}


@pytest.mark.parametrize("state", State)
def test_held_work_waits_only_for_an_operation(state):
    outcomes = (Event.LOAD, Event.IDLE, Event.VERIFIED, Event.GAVE_UP)
    reached = [state]
    for earlier in reached:
        if Admission.HOLD in RULES[earlier]:
            later = [to for event, to in RULES[earlier].transitions.items() if event in outcomes]
            assert later
            reached += later
            assert len(reached) < 10  # or the states would form a loop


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

    async def call(self, index, task, progress):
        if isinstance(task, m.Allocate | m.Commit | m.Release | m.HandOver):
            self._write(index, task)
        await asyncio.sleep(0.001)
        if isinstance(task, m.Commit) and self.failures_left:
            self.failures_left -= 1
            raise LaunchError("The commit failed.")
        if isinstance(task, m.CheckValues):
            self.verified.add(index)
        footprint = m.Footprint(self.sizes[index], self.capacity, str(self.sizes[index]))
        allocation = m.Allocation(context_length=64, kv_tokens=64, notes=[])
        return [m.Done(0, allocation, footprint=footprint)]

    def _write(self, index, task):
        self.verified.discard(index)
        self._check(index not in self.running.values(), f"a sequence ran during {type(task)}")
        if isinstance(task, m.Allocate):
            self.allocated.add(index)
        elif isinstance(task, m.Release):
            self.allocated.discard(index)
        else:
            self._check(index in self.allocated, f"{type(task)} with no storage")
        if isinstance(task, m.HandOver):
            self._check(
                self.sizes[index] == self.sizes[task.model_index], "two shapes in one storage"
            )
            self.allocated ^= {index, task.model_index}
            self.hand_overs += 1
        self._check(len(self.allocated) <= self.most, "too many models")
        self._check(sum(self.sizes[s] for s in self.allocated) <= self.capacity, "out of memory")

    def _check(self, holds, breach):
        self.violations += [breach] * (not holds)

    def send_to_engine(self, index, order):
        if isinstance(order, Submit):
            self.running[index, order.id] = index
            self._check(index in self.verified, "a sequence met unverified weights")
            asyncio.get_running_loop().call_later(0.003, self._finish, index, order.id)

    def _finish(self, index, id):
        del self.running[index, id]
        self.engines[index].receive(StepResult([Output(id, finish="length")], EngineStats()))


def make_server(sizes=(1,), **settings):
    settings = apply_device_defaults(Settings(load_format="dummy", device="cpu", **settings))
    options = model_set_options(settings, host_memory=8 << 30, rendezvous_port=0)
    ranks = FakeRanks(sizes, options.max_loaded_models)
    return ModelSet(options, ranks, Cluster(), origin=0), ranks


async def generate_from(model, tokenizing):
    """How the sequence finished, or None if the request was refused."""
    with suppress(UnavailableError):
        async with model.use() as served:
            await asyncio.sleep(tokenizing)  # while the state moves on
            output = asyncio.Future()
            served.engine.submit([1], Sampling(max_new_tokens=1), output.set_result)
        return (await output).finish


async def operate(operation):
    with suppress(LaunchError, UnavailableError):
        await operation()


async def walk(rng, folder):
    server, ranks = make_server(model_path=folder)
    (model,) = server.models.values()

    def generate():
        return generate_from(model, rng.random() * 0.004)

    operations = [model.sleep, model.wake, lambda: model.update_weights(str(folder))]
    clients = [asyncio.create_task(generate())]
    await server.start()
    drain_at = rng.randrange(60)
    for step in range(30):
        clients.append(asyncio.create_task(generate()))
        if rng.random() < 0.3:
            clients.append(asyncio.create_task(operate(rng.choice(operations))))
        if rng.random() < 0.1:
            ranks.failures_left += 1
        if step == drain_at:
            server.drain()
        await asyncio.sleep(rng.random() * 0.005)
    await asyncio.wait_for(asyncio.gather(*clients), 60)  # no client is left waiting

    assert ranks.violations == []
    assert Admission.HOLD not in model.machine.rules
    serving = model.machine.state is State.SERVING
    assert (await generate() == "length") == serving == bool(ranks.verified)
    await server.close()
    assert await generate() is None


@pytest.mark.parametrize("seed", range(12))
def test_each_client_is_answered_and_only_by_verified_weights(seed, tiny_folder):
    asyncio.run(walk(random.Random(seed), tiny_folder))


def make_several(folder, sizes, **settings):
    return make_server(sizes, models={f"model-{n}": folder for n in range(len(sizes))}, **settings)


async def walk_several(rng, folder):
    sizes = [rng.choice([1, 1, 2, 3]) for _ in range(rng.randint(1, 5))]
    limits = {"max_loaded_models": rng.randint(1, 3), "idle_timeout": rng.choice([None, 0.004])}
    server, ranks = make_several(folder, sizes, **limits)
    models = list(server.models.values())
    clients = [asyncio.create_task(generate_from(models[-1], 0))]
    await server.start()
    drain_at = rng.randrange(100)
    for step in range(50):
        model = rng.choice(models)
        clients.append(asyncio.create_task(generate_from(model, rng.random() * 0.004)))
        if rng.random() < 0.2:
            update = partial(model.update_weights, str(folder))
            operations = [model.sleep, model.wake, server.sleep, server.wake, server.wake, update]
            clients.append(asyncio.create_task(operate(rng.choice(operations))))
        if rng.random() < 0.05 and "ready" not in {each.status for each in models}:
            ranks.failures_left = 1
        if step == drain_at:
            server.drain()
        await asyncio.sleep(rng.random() * 0.005)
    await asyncio.wait_for(asyncio.gather(*clients), 60)  # no client is left waiting

    ranks.failures_left = 0
    for model in models if drain_at >= 50 else ():
        await model.wake()
        assert await generate_from(model, 0) == "length"
    assert not server.failure.done()
    assert ranks.violations == []
    await server.close()
    assert [await generate_from(model, 0) for model in models] == [None] * len(models)


@pytest.mark.parametrize("seed", range(12))
def test_several_models_answer_each_client_within_the_memory(seed, tiny_folder):
    asyncio.run(walk_several(random.Random(seed), tiny_folder))


def test_none_starves_when_busy_models_take_turns(tiny_folder):
    async def run():
        server, ranks = make_several(tiny_folder, [1, 1, 2], max_loaded_models=1)
        await server.start()

        async def client(model):  # with four of these, a model is never idle of its own accord
            while min(each.report()["loads"] for each in server.models.values()) < 3:
                assert await generate_from(model, 0.001) == "length"

        await asyncio.wait_for(asyncio.gather(*map(client, [*server.models.values()] * 4)), 60)
        assert ranks.hand_overs and not ranks.violations
        await server.close()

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
        server, ranks = make_several(tiny_folder, sizes, max_loaded_models=most)
        await server.start()
        for index in asked:
            assert await generate_from(server.models[f"model-{index}"], 0) == "length"
        assert (ranks.verified, ranks.allocated, ranks.violations) == (left, left, [])
        await server.close()

    asyncio.run(run())


def test_an_idle_model_goes_before_an_older_one_that_is_in_use(tiny_folder):
    async def run():
        server, ranks = make_several(tiny_folder, [1, 1, 1], max_loaded_models=2)
        await server.start()
        first, *others = server.models.values()
        async with first.use():
            for model in others:
                assert await generate_from(model, 0) == "length"
        assert ranks.verified == {0, 2}
        await server.close()

    asyncio.run(run())


def test_a_first_model_that_runs_out_of_time_leaves_the_others_serving(tiny_folder, monkeypatch):
    async def run():
        server, _ = make_several(tiny_folder, [1, 1], startup_timeout=0.2)
        first, second = server.models.values()
        with monkeypatch.context() as patch:
            patch.setattr(Phases, "_commit", lambda *_: asyncio.Future())
            await server.start()
        assert "--startup-timeout" in first.report()["error"]
        monkeypatch.setattr(GraphRunner, "enforce_timeouts", lambda _: asyncio.sleep(0))
        assert await generate_from(second, 0) == "length"
        await server.close()

    asyncio.run(run())


def test_a_bug_at_the_end_of_a_load_leaves_no_request_waiting(tiny_folder, monkeypatch):
    async def run():
        server, _ = make_several(tiny_folder, [1, 1])
        await server.start()
        monkeypatch.setattr(ModelVersion, "served_model", None)
        assert await asyncio.wait_for(generate_from(server.models["model-1"], 0), 10) is None
        assert "broke off half done" in str(server.failure.result())
        await server.close()

    asyncio.run(run())


def test_an_update_that_cannot_pause_frees_its_download(tiny_folder):
    async def run():
        server, _ = make_server(model_path=tiny_folder, watchdog_timeout=0.5)
        (model,) = server.models.values()
        await server.start()
        async with model.use():
            with pytest.raises(LaunchError, match="still running"):
                await model.update_weights(str(tiny_folder))
        assert model.versions.candidate is None
        await server.close()

    asyncio.run(run())


def test_a_follower_resolves_again_after_the_leader_has_cancelled_its_load(tiny_folder):
    """The leader does, so a follower that kept an older revision could never agree with it."""

    class NeverPassed(Run):
        def __init__(self):
            self.reached = asyncio.Event()

        async def barrier(self, *_):
            self.reached.set()
            await asyncio.Future()

    async def run():
        server, _ = make_several(tiny_folder, [1, 1])
        await server.start()
        versions, snapshots = server.models["model-1"].versions, []
        for _ in range(2):
            work, barriers = Work(operation=Operation.LOAD, model_index=1), NeverPassed()
            load = asyncio.create_task(server.execute(work, barriers))
            await barriers.reached.wait()
            load.cancel()
            await asyncio.wait([load])
            snapshots.append(versions.current.snapshot)
        assert snapshots[0] is not snapshots[1]
        await server.close()

    asyncio.run(run())

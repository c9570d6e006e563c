"""One rank of two fails or hangs, at each point of each operation. No other is left waiting."""

import asyncio
import os
import signal
import time

import psutil
import pytest

from launcher.ipc.messages import Ping
from launcher.lifecycle import watchdog
from launcher.lifecycle.states import State
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from tests.support.editing import to_pickle
from tests.support.faults.forked import generate, on_a_loop, two_ranks, until
from tests.support.models import copy_checkpoint, reference_logprobs, save_model, tiny_model

PROMPT = [3, 250, 17, 130]
RANKS = pytest.mark.parametrize("rank", [0, 1])
WRITING = ["commit", "read", "storage", "values", "canary", "content"]
LOADING = ["allocate", "capture", *WRITING]
COLLECTIVE = ["capture", "values", "canary"]  # the other rank may be waiting in a collective


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def other_folder(other, tmp_path_factory):
    """A pickle, so that an update has every phase."""
    return str(to_pickle(save_model(other, tmp_path_factory.mktemp("other"))).parent)


async def start(supervisor):
    await supervisor.start([])
    await supervisor.run_deferred_work()


async def assert_serves(supervisor, model):
    tokens = await generate(supervisor, PROMPT)
    assert tokens == reference_logprobs(model, PROMPT + tokens).argmax(1)[3:-1].tolist()


async def begin(supervisor, operation, faults, fault, other_folder):
    """Starts the operation with the fault armed, and returns its task."""
    await start(supervisor)
    if operation == "wake":
        await supervisor.sleep()
    if operation == "restore":  # the update fails at its very end, on the other rank
        faults.arm("content", 1 - fault[1])
        supervisor.ranks.call = armed_on_failure(supervisor.ranks.call, faults, fault)
    else:
        faults.arm(*fault)
    work = {"wake": supervisor.wake, "sleep": supervisor.sleep}.get(operation)
    task = supervisor.spawn(work() if work else supervisor.update_weights(other_folder))
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def armed_on_failure(call, faults, fault):
    async def wrapper(*args):
        try:
            return await call(*args)
        except LaunchError:
            await call(Ping(), Progress())  # the other rank may still be at the failed task
            faults.arm(*fault)
            raise

    return wrapper


@RANKS
@pytest.mark.parametrize("point", ["import", *LOADING, "detach"])
@on_a_loop
async def test_a_failure_ends_the_start(tiny_folder, faults, point, rank):
    faults.arm(point, rank)
    async with two_ranks(tiny_folder, faults) as supervisor:
        starting = supervisor.spawn(start(supervisor))
        await asyncio.wait([starting, supervisor.failure], return_when=asyncio.FIRST_COMPLETED)
        error = supervisor.failure.result() if supervisor.failure.done() else starting.exception()
        assert f"Rank {rank} failed" in str(error)
        assert f"struck at {point}" in str(error)


@RANKS
@on_a_loop
async def test_an_update_that_fails_outside_the_collectives_is_undone(
    tiny, tiny_folder, other, other_folder, faults, rank
):
    points = ["describe"] * (rank == 0) + ["scan"] + [p for p in WRITING if p not in COLLECTIVE]
    async with two_ranks(tiny_folder, faults) as supervisor:
        await start(supervisor)
        for point in points:
            faults.arm(point, rank)
            with pytest.raises(LaunchError, match=f"Rank {rank} failed .* struck at {point}"):
                await supervisor.update_weights(other_folder)
            await assert_serves(supervisor, tiny)
        await supervisor.update_weights(other_folder)
        await assert_serves(supervisor, other)


@RANKS
@pytest.mark.parametrize("mode", ["stream", "overlap"])
@on_a_loop
async def test_a_wake_that_fails_outside_the_collectives_stays_asleep(
    tiny, tiny_folder, faults, mode, rank
):
    async with two_ranks(tiny_folder, faults, startup_weight_load_mode=mode) as supervisor:
        await start(supervisor)
        await supervisor.sleep()
        for point in (point for point in LOADING if point not in COLLECTIVE):
            faults.arm(point, rank)
            with pytest.raises(LaunchError, match=f"struck at {point}.* stays asleep"):
                await supervisor.wake()
            assert supervisor.machine.state is State.ASLEEP
        await supervisor.wake()
        await assert_serves(supervisor, tiny)


@RANKS
@pytest.mark.parametrize(
    ("operation", "point"),
    [("update", point) for point in WRITING if point in COLLECTIVE]
    + [("restore", point) for point in WRITING]
    + [("sleep", "release")]
    + [("wake", point) for point in (*COLLECTIVE, "detach")],
)
@on_a_loop
async def test_any_other_failure_ends_the_server(
    tiny_folder, other_folder, faults, operation, point, rank
):
    async with two_ranks(tiny_folder, faults) as supervisor:
        await begin(supervisor, operation, faults, (point, rank), other_folder)
        assert f"struck at {point}-{rank}" in str(await supervisor.failure)
        assert supervisor.state == "failed"


@on_a_loop
async def test_a_fault_in_the_front_leaves_no_request_held(tiny_folder, faults, monkeypatch):
    async with two_ranks(tiny_folder, faults) as supervisor:
        await start(supervisor)
        monkeypatch.setattr("launcher.lifecycle.supervisor.replace_weights", None)
        await asyncio.gather(supervisor.update_weights(str(tiny_folder)), return_exceptions=True)
        assert supervisor.state == "failed"


@on_a_loop
async def test_a_failed_wake_stops_the_other_ranks_commit(tiny_folder, faults, tmp_path):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    # A cast makes `stream` copy, where it would otherwise only map.
    settings = {"startup_weight_load_mode": "stream", "dtype": "bfloat16"}
    settings["model_loader_extra_config"] = {"num_threads": 1}
    async with two_ranks(folder, faults, **settings) as supervisor:
        await start(supervisor)
        await supervisor.sleep()
        rank = psutil.Process(supervisor.pids[0])
        threads = rank.num_threads()
        faults.arm("read", 0, "crawl")  # ten seconds for the whole model
        faults.arm("read", 1)
        with pytest.raises(LaunchError, match="stays asleep"):
            await asyncio.wait_for(supervisor.wake(), 8)
        assert [file for file in rank.open_files() if file.path.startswith(str(folder))] == []
        await asyncio.wait_for(until(lambda: rank.num_threads() <= threads), 2)


@pytest.mark.parametrize(
    ("operation", "point", "rank"),
    [
        ("update", "commit", 1),
        ("update", "values", 0),
        ("restore", "read", 0),
        ("sleep", "release", 1),
        ("wake", "allocate", 0),
        ("wake", "capture", 1),
    ],
)
@on_a_loop
async def test_the_watchdog_sees_a_hang_in_any_operation(
    tiny_folder, other_folder, faults, skip_ten_minutes, operation, point, rank
):
    async with two_ranks(tiny_folder, faults) as supervisor:
        await begin(supervisor, operation, faults, (point, rank, "hang"), other_folder)
        supervisor.spawn(watchdog.watch(supervisor, 300))
        await until(lambda: operation in supervisor.ranks.activity() and not faults.pending())
        await asyncio.sleep(0.2)  # for the other rank's last report
        skip_ten_minutes()
        assert f"(--watchdog-timeout) during {operation}." in str(await supervisor.failure)
        assert supervisor.machine.state is State.HUNG


@on_a_loop
async def test_the_watchdog_sees_a_rank_that_freezes_with_nothing_to_do(
    tiny_folder, faults, skip_ten_minutes
):
    async with two_ranks(tiny_folder, faults) as supervisor:
        await start(supervisor)
        supervisor.spawn(watchdog.watch(supervisor, 300))
        os.kill(supervisor.pids[1], signal.SIGSTOP)
        await asyncio.sleep(0.2)
        skip_ten_minutes()
        assert "rank 1 is stopped" in str(await supervisor.failure)


@on_a_loop
async def test_a_job_that_is_suspended_as_a_whole_has_not_hung(
    tiny, tiny_folder, faults, monkeypatch
):
    monkeypatch.setattr(watchdog, "_INTERVAL", 0.02)
    async with two_ranks(tiny_folder, faults) as supervisor:
        await start(supervisor)
        supervisor.spawn(watchdog.watch(supervisor, 300))
        os.kill(supervisor.pids[0], signal.SIGSTOP)
        serving = supervisor.spawn(assert_serves(supervisor, tiny))
        await until(lambda: supervisor.ranks.engine.busy)
        clock = time.clock_gettime
        monkeypatch.setattr(time, "clock_gettime", lambda which: clock(which) + 600)
        await asyncio.sleep(0.2)
        assert supervisor.state == "ready"
        os.kill(supervisor.pids[0], signal.SIGCONT)
        await serving


@on_a_loop
async def test_an_update_whose_files_stall_fails_alone(
    tiny, tiny_folder, other, other_folder, faults, skip_ten_minutes
):
    async with two_ranks(tiny_folder, faults) as supervisor:
        update = await begin(supervisor, "update", faults, ("scan", 1, "hang"), other_folder)
        await until(lambda: not faults.pending())
        await asyncio.sleep(0.2)
        skip_ten_minutes()
        supervisor.spawn(watchdog.watch(supervisor, 300))
        with pytest.raises(LaunchError, match=r"No progress .* update\.scan\. Check the ranks"):
            await update
        await assert_serves(supervisor, tiny)
        await supervisor.sleep()  # the stuck thread holds no part of the model

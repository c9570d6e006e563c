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
from tests.support.faults.forked import generate, on_a_loop, only_model, two_ranks, until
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


async def start(server):
    await server.start()
    await server.finish_start()


async def assert_serves(server, model):
    tokens = await generate(only_model(server), PROMPT)
    assert tokens == reference_logprobs(model, PROMPT + tokens).argmax(1)[3:-1].tolist()


async def begin(server, operation, faults, fault, other_folder):
    """Starts the operation with the fault armed, and returns its task."""
    await start(server)
    if operation == "wake":
        await server.sleep()
    if operation == "restore":  # the update fails at its very end, on the other rank
        faults.arm("content", 1 - fault[1])
        only_model(server).ranks.call = armed_on_failure(
            only_model(server).ranks.call, faults, fault
        )
    else:
        faults.arm(*fault)
    work = {"wake": server.wake, "sleep": server.sleep}.get(operation)
    task = server.spawn(work() if work else only_model(server).update_weights(other_folder))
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
    async with two_ranks(tiny_folder, faults) as server:
        starting = server.spawn(start(server))
        await asyncio.wait([starting, server.failure], return_when=asyncio.FIRST_COMPLETED)
        error = server.failure.result() if server.failure.done() else starting.exception()
        assert f"Rank {rank} failed" in str(error)
        assert f"struck at {point}" in str(error)


@RANKS
@on_a_loop
async def test_an_update_that_fails_outside_the_collectives_is_undone(
    tiny, tiny_folder, other, other_folder, faults, rank
):
    points = ["describe"] * (rank == 0) + ["scan"] + [p for p in WRITING if p not in COLLECTIVE]
    async with two_ranks(tiny_folder, faults) as server:
        await start(server)
        for point in points:
            faults.arm(point, rank)
            with pytest.raises(LaunchError, match=f"Rank {rank} failed .* struck at {point}"):
                await only_model(server).update_weights(other_folder)
            await assert_serves(server, tiny)
        await only_model(server).update_weights(other_folder)
        await assert_serves(server, other)


@RANKS
@pytest.mark.parametrize("mode", ["stream", "overlap"])
@on_a_loop
async def test_a_wake_that_fails_outside_the_collectives_stays_asleep(
    tiny, tiny_folder, faults, mode, rank
):
    async with two_ranks(tiny_folder, faults, startup_weight_load_mode=mode) as server:
        await start(server)
        await server.sleep()
        for point in (point for point in LOADING if point not in COLLECTIVE):
            faults.arm(point, rank)
            with pytest.raises(LaunchError, match=f"struck at {point}.* stays asleep"):
                await server.wake()
            assert only_model(server).machine.state is State.ASLEEP
        await server.wake()
        await assert_serves(server, tiny)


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
    async with two_ranks(tiny_folder, faults) as server:
        await begin(server, operation, faults, (point, rank), other_folder)
        assert f"struck at {point}-{rank}" in str(await server.failure)
        assert server.state == "failed"


@on_a_loop
async def test_a_fault_in_the_front_leaves_no_request_held(tiny_folder, faults, monkeypatch):
    async with two_ranks(tiny_folder, faults) as server:
        await start(server)
        monkeypatch.setattr("launcher.loading.history.VersionHistory.accept_update", None)
        await asyncio.gather(
            only_model(server).update_weights(str(tiny_folder)), return_exceptions=True
        )
        assert server.state == "failed"


@on_a_loop
async def test_a_failed_wake_stops_the_other_ranks_commit(tiny_folder, faults, tmp_path):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    # A cast makes `stream` copy, where it would otherwise only map.
    settings = {"startup_weight_load_mode": "stream", "dtype": "bfloat16"}
    settings["model_loader_extra_config"] = {"num_threads": 1}
    async with two_ranks(folder, faults, **settings) as server:
        await start(server)
        await server.sleep()
        rank = psutil.Process(server.pids[0])
        threads = rank.num_threads()
        faults.arm("read", 0, "crawl")  # ten seconds for the whole model
        faults.arm("read", 1)
        with pytest.raises(LaunchError, match="stays asleep"):
            await asyncio.wait_for(server.wake(), 8)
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
    async with two_ranks(tiny_folder, faults) as server:
        await begin(server, operation, faults, (point, rank, "hang"), other_folder)
        server.spawn(watchdog.watch(server, 300))
        await until(lambda: operation in server.group.activity() and not faults.pending())
        await asyncio.sleep(0.2)  # for the other rank's last report
        skip_ten_minutes()
        assert f"(--watchdog-timeout) during {operation}." in str(await server.failure)
        assert server.state == "failed"


@on_a_loop
async def test_the_watchdog_sees_a_rank_that_freezes_with_nothing_to_do(
    tiny_folder, faults, skip_ten_minutes
):
    async with two_ranks(tiny_folder, faults) as server:
        await start(server)
        server.spawn(watchdog.watch(server, 300))
        os.kill(server.pids[1], signal.SIGSTOP)
        await asyncio.sleep(0.2)
        skip_ten_minutes()
        assert "rank 1 is stopped" in str(await server.failure)


@on_a_loop
async def test_a_job_that_is_suspended_as_a_whole_has_not_hung(
    tiny, tiny_folder, faults, monkeypatch
):
    monkeypatch.setattr(watchdog, "_INTERVAL", 0.02)
    async with two_ranks(tiny_folder, faults) as server:
        await start(server)
        server.spawn(watchdog.watch(server, 300))
        os.kill(server.pids[0], signal.SIGSTOP)
        serving = server.spawn(assert_serves(server, tiny))
        await until(lambda: only_model(server).ranks.engine.busy)
        clock = time.clock_gettime
        monkeypatch.setattr(time, "clock_gettime", lambda which: clock(which) + 600)
        await asyncio.sleep(0.2)
        assert server.state == "ready"
        os.kill(server.pids[0], signal.SIGCONT)
        await serving


@on_a_loop
async def test_an_update_whose_files_stall_fails_alone(
    tiny, tiny_folder, other, other_folder, faults, skip_ten_minutes
):
    async with two_ranks(tiny_folder, faults) as server:
        update = await begin(server, "update", faults, ("scan", 1, "hang"), other_folder)
        await until(lambda: not faults.pending())
        await asyncio.sleep(0.2)
        skip_ten_minutes()
        server.spawn(watchdog.watch(server, 300))
        with pytest.raises(LaunchError, match=r"No progress .* update\.scan\. Check the ranks"):
            await update
        await assert_serves(server, tiny)
        await server.sleep()  # the stuck thread holds no part of the model

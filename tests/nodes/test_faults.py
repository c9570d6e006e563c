"""Groups on loopback in which a node is wrong, missing, dead or frozen."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.adapters import RECIPES, tune
from tests.support.fake_hub import NAME, FakeHub
from tests.support.gate import Gate
from tests.support.models import save_model, tiny_model
from tests.support.nodes import Group, assert_all_fail, begin_request, hub_variables, wait_for_phase
from tests.support.process import wait_for

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def test_another_checkpoint_is_refused(tiny_folder, tmp_path):
    with Group() as group:
        nodes = (
            group.start(0, tiny_folder),
            group.start(1, save_model(tiny_model(seed=1), tmp_path)),
        )
        assert_all_fail(nodes, r"Node 1 \(.*\) does not match node 0: the checkpoint's tensor", 60)


@EXHAUSTIVE
def test_so_is_one_that_is_still_on_the_hub(tiny_folder, tmp_path):
    with FakeHub() as hub, Group() as group:
        hub.publish(save_model(tiny_model(seed=1), tmp_path / "other"))
        nodes = group.start(0, tiny_folder), group.start(1, NAME, env=hub_variables(hub, tmp_path))
        assert_all_fail(nodes, "does not match node 0: the checkpoint's tensor", 60)


@SLOW
@pytest.mark.parametrize("what", ["setting", "version", pytest.param("adapter", marks=EXHAUSTIVE)])
def test_other_differences_are_refused(what, tiny, tiny_folder, tmp_path):
    ours, theirs, env = [], [], {}
    if what == "setting":
        theirs, cause = ["--context-length", 64], "--context-length is 64 there, and not given on"
    elif what == "version":
        (tmp_path / "sitecustomize.py").write_text(
            "from launcher import version as v; v.__version__ = '0'"
        )
        env, cause = {"PYTHONPATH": str(tmp_path)}, "launch-server is 0 there"
    else:
        folders = (tune(tiny, tmp_path / str(n), n, **RECIPES["all"]).folder for n in (0, 1))
        (ours, theirs), cause = (["--lora-paths", f"a={f}"] for f in folders), "the adapter a is"
    with Group() as group:
        nodes = group.start(0, tiny_folder, *ours), group.start(1, tiny_folder, *theirs, env=env)
        assert_all_fail(nodes, rf"Node 1 \(.*\) does not match node 0: {cause}", 60)


@SLOW
@pytest.mark.parametrize("impatient", [0, pytest.param(1, marks=EXHAUSTIVE)])
def test_a_node_that_never_comes_is_named(impatient, tiny_folder, tmp_path):
    gate = Gate(tmp_path)
    with Group(4) as group:
        nodes = [
            group.start(n, tiny_folder, env=gate.env if n == impatient else {}) for n in (0, 1)
        ]
        wait_for(lambda: "has joined" in nodes[0].log and nodes[1].startup())
        wait_for_phase(nodes[1], "commit")
        wait_for(lambda: all("Waiting for nodes 2, 3" in node.log for node in nodes))
        gate.skip_an_hour()
        assert_all_fail(nodes, "--startup-timeout .* nodes 2, 3 never came")


@SLOW
def test_so_is_node_0(tiny_folder, tmp_path):
    gate = Gate(tmp_path)
    with Group() as group:
        node = group.start(1, tiny_folder, env=gate.env)
        wait_for(lambda: re.search(r"Waiting for node 0 at .* \(Connection refused\)", node.log))
        gate.skip_an_hour()
        assert_all_fail([node], r"node 0 never came at 127.0.0.1 port \d+ \(Connection refused\)")


@SLOW
def test_a_second_claim_to_a_rank_harms_only_itself(tiny_folder):
    with Group() as group:
        leader, _ = group.start_all(tiny_folder)
        before = leader.generate("Hi")["output_ids"]
        strays = group.start(0, tiny_folder), group.start(1, tiny_folder)
        assert_all_fail(strays[:1], "only one node has --node-rank 0", 60)
        assert_all_fail(strays[1:], "Node 1 .* was turned away: .* has --node-rank 1 already", 60)
        assert leader.generate("Hi")["output_ids"] == before


@SLOW
@pytest.mark.parametrize(
    ("victim", "how", "is_busy"),
    [
        (0, signal.SIGKILL, True),
        (1, signal.SIGKILL, True),
        pytest.param(1, signal.SIGKILL, False, marks=EXHAUSTIVE),
        pytest.param(0, signal.SIGSTOP, False, marks=EXHAUSTIVE),
        (1, signal.SIGSTOP, True),
    ],
)
def test_a_dead_or_frozen_node_ends_the_other(victim, how, is_busy, tiny_folder):
    with Group() as group, ThreadPoolExecutor() as pool:
        nodes = group.start_all(tiny_folder)
        reply = begin_request(nodes[0], pool) if is_busy else None
        for process in psutil.Process(nodes[victim].process.pid), *nodes[victim].ranks():
            process.send_signal(how)
        assert_all_fail([nodes[1 - victim]], rf"Node {victim} \(.*\) (is lost|has stopped)")
        if reply and victim:
            assert reply.result().status_code == 503
            assert "Node 1" in reply.result().text


@EXHAUSTIVE
def test_every_survivor_names_the_node_that_died(tiny_folder):
    with Group(4) as group, ThreadPoolExecutor() as pool:
        nodes = group.start_all(tiny_folder)
        begin_request(nodes[0], pool)
        nodes.pop(2).process.kill()
        assert_all_fail(nodes, r"Node 2 \(")


@SLOW
def test_a_rank_that_dies_is_named_on_every_node(tiny_folder):
    with Group(tp_size=4) as group:
        nodes = group.start_all(tiny_folder)
        nodes[1].ranks()[1].kill()
        assert_all_fail(nodes, "Rank 3 was killed by SIGKILL")


@SLOW
def test_node_0_names_a_rank_that_hangs_on_another(tiny_folder):
    with Group(tp_size=4) as group, ThreadPoolExecutor() as pool:
        nodes = group.start(0, tiny_folder, "--watchdog-timeout", 5), group.start(1, tiny_folder)
        reply = begin_request(nodes[0].wait_settled(), pool)
        nodes[1].ranks()[1].suspend()
        assert_all_fail(nodes, "--watchdog-timeout.*on node 1, rank 3 is stopped")
        assert reply.result().status_code == 503


@SLOW
def test_a_failed_load_on_one_node_ends_the_start(tiny_folder, tmp_path):
    gate = Gate(tmp_path, "commit", 1)
    with Group() as group:
        mode = "--startup-weight-load-mode", "overlap", "--weight-loader-disable-mmap"
        nodes = group.start(0, tiny_folder), group.start(1, tiny_folder, *mode, env=gate.env)
        wait_for(lambda: "has joined" in nodes[0].log)
        gate.fail_reads()
        gate.open()
        assert_all_fail(nodes, "Rank 1 failed during commit")
        assert re.search(r"Node 1 \(.*\) failed", nodes[0].log)


@SLOW
@pytest.mark.parametrize(
    "signalled",
    [pytest.param((0,), marks=EXHAUSTIVE), (1,), pytest.param((0, 1), marks=EXHAUSTIVE)],
)
def test_a_stop_during_the_start(signalled, tiny_folder):
    with Group(4) as group:
        nodes = [group.start(n, tiny_folder) for n in (0, 1)]
        wait_for(lambda: "has joined" in nodes[0].log)
        for rank in signalled:
            nodes[rank].process.terminate()
        assert [node.process.wait(20) for node in nodes] == [0, 0]


@SLOW
def test_a_node_that_waits_alone_stops_at_once(tiny_folder):
    with Group() as group:
        node = group.start(1, tiny_folder)
        wait_for(lambda: "Waiting for node 0" in node.log)
        node.process.terminate()
        assert node.process.wait(20) == 0


@SLOW
def test_a_second_signal_to_a_follower_fails_the_drain(tiny_folder):
    with Group() as group, ThreadPoolExecutor() as pool:
        leader, follower = group.start_all(tiny_folder)
        reply = begin_request(leader, pool)
        follower.process.terminate()
        wait_for(lambda: "Stopping" in leader.log)
        follower.process.terminate()
        assert_all_fail([leader], "Node 1 .* was stopped before the drain ended")
        assert (reply.result().status_code, follower.process.wait(20)) == (503, 0)

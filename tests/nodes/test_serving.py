"""Groups on loopback that start, serve, change their weights and stop."""

import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from launcher import Engine
from launcher.ipc.messages import LEADER_MAILBOX
from tests.support.adapter_requests import assert_serves, load_adapter, unload_adapter
from tests.support.adapters import RECIPES, tune
from tests.support.editing import to_pickle
from tests.support.fake_hub import NAME, FakeHub
from tests.support.gate import Gate
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model
from tests.support.nodes import (
    ROOT,
    Group,
    assert_is,
    begin_request,
    hub_variables,
    phases,
    wait_for_phase,
)
from tests.support.process import ServerProcess, wait_for
from tests.support.serving import ADMIN_FLAGS, PROMPT, admin, is_from, metric_value, update
from tests.support.speculation import ReferenceMtp, answers

EXHAUSTIVE = pytest.mark.exhaustive
MODE = "--startup-weight-load-mode"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_group_from_start_to_stop(tiny, tiny_folder, tmp_path):
    other = tiny_model(seed=1)
    with Group() as group, ThreadPoolExecutor() as pool:
        follower = group.start(1, copy_checkpoint(tiny_folder, tmp_path / "elsewhere"))
        leader = group.start(0, tiny_folder, *ADMIN_FLAGS)
        assert_is(tiny, leader.wait_ready())
        for node in leader.startup()["nodes"]:
            assert node["state"] == "ready"
            assert {phases(node)[name] for name in ("resolve", "commit", "verify")} == {"done"}
        assert follower.wait_ready().http.get("/readyz").status_code == 200
        refused = follower.http.post("/generate", json={"text": "Hi"})
        assert (refused.status_code, "Node 0 serves" in refused.text) == (404, True)
        for node in leader, follower:
            assert "libtorch" not in Path(f"/proc/{node.process.pid}/maps").read_text()
            sockets = [c for rank in node.ranks() for c in rank.net_connections()]
            assert all(c.laddr.ip.endswith("127.0.0.1") for c in sockets)

        store = TCPStore("127.0.0.1", group.port, timeout=timedelta(seconds=30))
        store.queue_push(LEADER_MAILBOX, pickle.dumps(Trap(tmp_path / "unpickled")))
        wait_for(lambda: "Ignored a message" in leader.log)
        assert not (tmp_path / "unpickled").exists()

        update(leader, save_model(other, tmp_path / "other")).raise_for_status()
        assert_is(other, leader)
        admin(leader, "/release_memory_occupation").raise_for_status()
        wait_for(lambda: follower.startup()["state"] == "sleeping")
        admin(leader, "/resume_memory_occupation").raise_for_status()
        assert_is(other, leader)

        reply = begin_request(leader, pool, max_new_tokens=100)
        follower.process.terminate()
        wait_for(lambda: "was asked to stop" in leader.log)
        leader.process.terminate()  # it has begun to drain, yet this is no second signal
        assert len(reply.result().json()["output_ids"]) == 100
        assert [node.process.wait(30) for node in (leader, follower)] == [0, 0]


def test_no_code_that_unpickles_is_near_the_network():
    unpickles = r"\bpickle\b|marshal|torch\.load|_object(_list)?\(|distributed\.rpc"
    patterns = ["launcher/cluster/*.py", "launcher/worker/nodes/*.py", "launcher/ipc/*.py"]
    patterns += ["server/**/collectives.py", "launcher/worker/trainer*.py"]
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert [path for path in paths if re.search(unpickles, path.read_text())] == []
    sources = [*ROOT.glob("launcher/**/*.py"), *ROOT.glob("server/**/*.py")]
    users = {
        path
        for path in sources
        if re.search(r"(import|from) torch(\.| import )distributed", path.read_text())
    }
    assert users and users <= {*paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "mode"), [(0, "overlap"), (1, "stream"), pytest.param(1, "serial", marks=EXHAUSTIVE)]
)
def test_the_first_to_come_commits_while_it_waits(first, mode, tiny, tiny_folder):
    with Group() as group:
        nodes = {first: (early := group.start(first, tiny_folder, MODE, mode))}
        wait_for_phase(early, "commit")
        assert [early.http.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        if first == 0:
            assert [node["state"] for node in early.startup()["nodes"]] == ["starting", "missing"]
        nodes[1 - first] = group.start(1 - first, tiny_folder, MODE, "overlap")
        assert_is(tiny, nodes[0].wait_ready())
        assert_is(tiny, nodes[0].wait_settled())


@pytest.mark.slow
@pytest.mark.parametrize("nnodes", [2, pytest.param(4, marks=EXHAUSTIVE)])
def test_four_ranks_with_pickles_on_some(nnodes, tiny, tiny_folder, tmp_path):
    to_pickle(pickled := copy_checkpoint(tiny_folder, tmp_path / "pickled"))
    with Group(nnodes, tp_size=4) as group:
        nodes = [group.start(n, pickled if n % 2 else tiny_folder) for n in range(nnodes)]
        assert_is(tiny, nodes[0].wait_ready())
        assert [len(node.ranks()) for node in nodes] == [4 // nnodes] * nnodes
        nodes[0].process.terminate()
        assert [node.process.wait(30) for node in nodes] == [0] * nnodes


@pytest.mark.slow
def test_the_smallest_pool_is_the_one_in_use(tmp_path):
    folder = save_model(model := tiny_hybrid(max_position_embeddings=1 << 20), tmp_path)
    with Group() as group:
        leader = group.start(0, folder, *ADMIN_FLAGS)
        group.start(1, folder, "--mem-fraction-static", 0.004)
        info = leader.wait_ready().http.get("/model_info").json()
        assert info["context_length"] == info["max_total_tokens"] < 1 << 20
        assert_is(model, leader)
        for route in "/release_memory_occupation", "/resume_memory_occupation":
            admin(leader, route).raise_for_status()
        assert_is(model, leader)
        assert leader.http.get("/model_info").json() == info


@pytest.mark.slow
def test_an_update_that_one_node_cannot_make_changes_nothing(tiny, tiny_folder, tmp_path):
    other, gate = tiny_model(seed=1), Gate(tmp_path, "commit", 1, armed=False)
    here, there = tmp_path / "here", tmp_path / "there"
    save_model(other, here / "next")
    there.mkdir()
    with Group() as group, ThreadPoolExecutor() as pool:
        leader = group.start(0, tiny_folder, *ADMIN_FLAGS, cwd=here)
        follower = group.start(1, tiny_folder, cwd=there, env=gate.env)
        leader.wait_settled()

        def assert_refused(reply, cause):
            assert reply.status_code == 400, reply.text
            assert re.match(rf"Node 1 \(.*{cause}", reply.json()["message"]), reply.text
            assert_is(tiny, leader)

        assert_refused(update(leader, "./next"), "next")
        save_model(tiny_model(seed=2), there / "next")
        assert_refused(update(leader, "./next"), "does not match node 0: the checkpoint's tensor")

        save_model(other, there / "next")
        gate.arm()
        reply = pool.submit(update, leader, "./next")
        gate.wait(follower)
        wait_for_phase(leader, "update.commit")
        gate.fail_reads("next")
        gate.open()
        assert_refused(reply.result(), "The old weights were restored")

        gate.fail_reads("no file")
        update(leader, "./next").raise_for_status()
        assert_is(other, leader)


@EXHAUSTIVE
def test_an_update_under_load_never_serves_a_mix(tiny, tiny_folder, tmp_path):
    folder = save_model(other := tiny_model(seed=1), tmp_path)
    with Group() as group, ThreadPoolExecutor() as pool:
        leader, _ = group.start_all(tiny_folder, *ADMIN_FLAGS)
        replies, updated = [leader.generate(PROMPT)], pool.submit(update, leader, folder)
        while not updated.done():
            replies += pool.map(lambda n: leader.generate(PROMPT, max_new_tokens=n), (3, 30))
        updated.result().raise_for_status()
        assert all(is_from(tiny, reply) or is_from(other, reply) for reply in replies)
        assert is_from(other, leader.generate(PROMPT))


@pytest.mark.slow
def test_a_resume_that_fails_on_one_node_leaves_all_asleep(tiny_folder, tmp_path):
    copy = copy_checkpoint(tiny_folder, tmp_path / "copy")
    folder = save_model(other := tiny_model(seed=1), tmp_path / "other")
    with Group() as group:
        leader, follower = group.start(0, tiny_folder, *ADMIN_FLAGS), group.start(1, copy)
        admin(leader.wait_ready(), "/release_memory_occupation").raise_for_status()
        shutil.rmtree(copy)
        refusal = admin(leader, "/resume_memory_occupation").text
        assert re.search(r"Node 1 .* has vanished .* stays asleep", refusal), refusal
        wait_for(lambda: follower.startup()["state"] == "sleeping")
        update(leader, folder).raise_for_status()
        admin(leader, "/resume_memory_occupation").raise_for_status()
        assert_is(other, leader)


@pytest.mark.slow
def test_adapters(tiny, tiny_folder, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    first = tune(tiny, here / "first", **RECIPES["all"])
    second = tune(tiny, here / "second", 1, **RECIPES["head"])
    shutil.copytree(first.folder, there / "moved")
    with Group() as group:
        leader = group.start(0, tiny_folder, *ADMIN_FLAGS, "--lora-paths", "a=./first", cwd=here)
        group.start(1, tiny_folder, "--lora-paths", "a=./moved", cwd=there)
        assert_serves(leader.wait_ready(), {None: tiny, "a": first.model})
        assert "Node 1" in load_adapter(leader, "b", "./second").text
        tune(tiny, there / "second", 2, **RECIPES["head"])
        assert "does not match node 0: the adapter b" in load_adapter(leader, "b", "./second").text
        shutil.copytree(second.folder, there / "second", dirs_exist_ok=True)
        load_adapter(leader, "b", "./second").raise_for_status()
        assert_serves(leader, {"a": first.model, "b": second.model})
        unload_adapter(leader, "a").raise_for_status()
        for route in "/release_memory_occupation", "/resume_memory_occupation":
            admin(leader, route).raise_for_status()
        assert_serves(leader, {None: tiny, "b": second.model})


@pytest.mark.slow
@pytest.mark.parametrize("honours_ranges", [True, pytest.param(False, marks=EXHAUSTIVE)])
def test_one_node_reads_the_hub_and_one_a_folder(honours_ranges, tiny, tiny_folder, tmp_path):
    with FakeHub() as hub, Group() as group:
        hub.publish(tiny_folder)
        hub.honours_ranges = honours_ranges
        leader = group.start(0, tiny_folder)
        group.start(1, NAME, env=hub_variables(hub, tmp_path))
        assert_is(tiny, leader.wait_ready())
        assert phases(leader.startup()["nodes"][1])["download"] == "done"


@pytest.mark.slow
def test_another_nodes_download_does_not_run_out_the_timeout(tiny, tiny_folder, tmp_path):
    to_pickle(pickled := copy_checkpoint(tiny_folder, tmp_path / "pickled"))
    gate = Gate(tmp_path, "download")
    with FakeHub() as hub, Group() as group:
        hub.publish(pickled)
        leader = group.start(0, NAME, env=hub_variables(hub, tmp_path) | gate.env)
        wait_for_phase(leader, "import")
        follower = group.start(1, tiny_folder, "--startup-timeout", 15)
        wait_for(lambda: (follower.startup() or {}).get("elapsed_s", 0) > 17, interval=0.5)
        gate.open()
        assert_is(tiny, leader.wait_ready())


@EXHAUSTIVE
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "NEXTN"])
def test_speculation_changes_no_answer(algorithm, tiny_folder, tmp_path):
    ReferenceMtp(model := tiny_hybrid()).save(folder := save_model(model, tmp_path / "model"))
    drafts = tiny_folder, copy_checkpoint(tiny_folder, tmp_path / "draft")
    with Group() as group, ServerProcess(folder, "--tp-size", 2) as plain:
        flags = [folder, *ADMIN_FLAGS, "--speculative-algorithm", algorithm]
        own = (["--speculative-draft-model-path", d] * (algorithm == "STANDALONE") for d in drafts)
        leader, _ = (group.start(rank, *flags, *each) for rank, each in enumerate(own))
        assert answers(leader.wait_ready()) == (expected := answers(plain.wait_ready()))
        assert metric_value(leader, "draft_tokens_total")
        update(leader, folder).raise_for_status()
        assert answers(leader) == expected


@pytest.mark.slow
def test_an_engine_leads_a_group(tiny, tiny_folder):
    with Group() as group:
        follower = group.start(1, tiny_folder)
        address = f"localhost:{group.port}"
        with Engine(tiny_folder, tp_size=2, nnodes=2, dist_init_addr=address) as engine:
            sampling = {"temperature": 0, "max_new_tokens": 4}
            assert is_from(tiny, engine.generate(PROMPT, sampling))
        assert follower.process.wait(30) == 0

"""Saved prefixes with signals, buckets, several models, ranks and nodes."""

import shutil

import pytest

from tests.support.models import save_model, tiny_hybrid, tiny_model
from tests.support.nodes import Group, phases
from tests.support.prefixes import SYSTEM_TOKENS, ask, entries, with_faults
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import metrics


def stop(*servers):
    servers[0].process.terminate()
    assert [server.process.wait(30) for server in servers] == [0] * len(servers), servers[0].log


def test_models_save_before_an_eviction_and_an_idle_release(faults, store, tiny_folder, tmp_path):
    other = save_model(tiny_model(seed=1), tmp_path / "other")  # It inherits the first's pool.
    flags = ["--models", f"a={tiny_folder}", f"b={other}", "--max-loaded-models", 1]
    flags += ["--prefix-cache-dir", store, "--idle-timeout", 1]
    with ServerProcess(*flags, env=with_faults()) as server:
        server.wait_ready()
        first = [ask(server, 0, model=name) for name in "ab"]
        assert [cached for cached, _ in first] == [0, 0]
        assert [ask(server, 0, model=name) for name in "ab"] == [(416, seen[1]) for seen in first]
        _, expected = ask(server, 0, system=1, model="b")
        wait_for(lambda: metrics(server.http)["model_loaded:b"] == 0)
        assert ask(server, 0, system=1, model="b") == (416, expected)
        assert metrics(server.http)["saved_prefix_restored_tokens_total:a"] >= 400
        wait_for(lambda: phases(server.startup())["prefixes"] == "done")
        count = len(entries(store))
        server.http.post("/flush_cache", json={"model": "a"}).raise_for_status()
        assert 0 < len(entries(store)) < count


def test_replicas_share_a_bucket_and_outlive_it(faults, bucket, tiny_folder, plain):
    flags = [tiny_folder, "--prefix-cache-dir", f"s3://{bucket.name}/kv", "--shutdown-timeout", 5]
    with ServerProcess(*flags, env=with_faults()) as server:
        ask(server.wait_ready(), 0)
        stop(server)
    with ServerProcess(*flags, env=with_faults()) as server:
        assert ask(server.wait_ready(), 1) == (SYSTEM_TOKENS, plain[1])
        assert metrics(server.http)["saved_prefix_errors_total"] == 0
        server.http.post("/flush_cache").raise_for_status()
        assert bucket.store.list().collect() == []
    bucket.proxy.holds = lambda request: True
    with ServerProcess(*flags[:-1], 1) as server:
        assert ask(server.wait_ready(), 2) == (0, plain[2])
        server.process.terminate()
        assert server.process.wait(15) == 0  # The client would wait 20 s for an answer.


@pytest.mark.slow
def test_each_node_of_a_hybrid_keeps_its_own_shard(faults, tmp_path):
    folder, stores = save_model(tiny_hybrid(), tmp_path / "model"), [tmp_path / "0", tmp_path / "1"]
    with Group() as group:
        nodes = [
            group.start(
                rank, folder, "--prefix-cache-dir", store, "--idle-timeout", 0.5, env=with_faults()
            )
            for rank, store in enumerate(stores)
        ]
        leader = nodes[0].wait_ready()

        def ask_after_release():
            wait_for(lambda: metrics(leader.http)["model_loaded"] == 0)
            return ask(leader, 0)

        _, expected = ask(leader, 0)
        assert ask_after_release() == (SYSTEM_TOKENS, expected)
        wait_for(lambda: metrics(leader.http)["model_loaded"] == 0)
        shutil.rmtree(stores[1])  # as if that pod had moved to another machine
        assert ask_after_release() == (0, expected)
        assert ask_after_release() == (SYSTEM_TOKENS, expected)
        ask(leader, 0, system=1)
        stop(*nodes)
    names = [{path.name for path in entries(store, "state")} for store in stores]
    assert names[0] == names[1] and len(names[0]) >= 2

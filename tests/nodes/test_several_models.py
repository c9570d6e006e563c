"""Groups on loopback whose models are loaded on demand."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.nodes import Group
from tests.support.process import wait_for
from tests.support.serving import ADMIN_FLAGS, admin, is_from
from tests.support.several_models import ask_model, models_flags, post_to_model


def models_of(node):
    return {model["name"]: model for model in node.startup()["models"]}


def test_models_take_turns_and_one_that_a_node_lacks_fails_alone(tiny, tmp_path):
    models = {"a": tiny, "b": tiny_model(seed=1), "c": tiny_model("qwen3", 2, num_hidden_layers=3)}
    here = {name: save_model(model, tmp_path / "here" / name) for name, model in models.items()}
    there = {name: copy_checkpoint(here[name], tmp_path / f"there-{name}") for name in models}
    shutil.rmtree(there["c"])
    with Group() as group, ThreadPoolExecutor() as pool:
        leader = group.start(0, *models_flags(here, 1))
        follower = group.start(1, *models_flags(there, 1))
        assert is_from(tiny, ask_model(leader.wait_ready(), "a"))

        refusal = post_to_model(leader, "c")
        assert refusal.status_code == 503
        assert re.search(r"Node 1 \(.*there-c", refusal.text)
        assert models_of(leader)["a"]["state"] == "ready"
        copy_checkpoint(here["c"], there["c"])
        wait_for(lambda: post_to_model(leader, "c").is_success)

        for name in "ab":
            assert is_from(models[name], ask_model(leader, name))
        phases = {phase["name"] for phase in models_of(leader)["b"]["phases"]}
        assert "load.commit" in phases and "load.allocate" not in phases
        replies = pool.map(lambda name: ask_model(leader, name), "cabcab")
        assert all(map(is_from, map(models.get, "cabcab"), replies))

        ask_model(leader, "c")
        body = {"model": "a", "model_path": str(here["b"])}
        admin(leader, "/update_weights_from_disk", **body).raise_for_status()
        assert is_from(models["b"], ask_model(leader, "a"))
        for route in "/release_memory_occupation", "/resume_memory_occupation":
            admin(leader, route).raise_for_status()
        assert models_of(leader)["a"]["state"] == "ready"
        assert is_from(models["b"], ask_model(leader, "a"))
        leader.process.terminate()
        assert [node.process.wait(30) for node in (leader, follower)] == [0, 0]


@pytest.mark.slow
def test_an_idle_model_is_released_on_every_node_and_compared_again(tiny, tiny_folder, tmp_path):
    copy, flags = copy_checkpoint(tiny_folder, tmp_path / "copy"), ("--idle-timeout", 0.3)
    with Group() as group:
        leader = group.start(0, tiny_folder, *flags, *ADMIN_FLAGS)
        follower = group.start(1, copy, *flags)
        leader.wait_ready()

        def wait_until_unloaded():
            wait_for(lambda: leader.startup()["models"][0]["state"] == "unloaded")

        wait_until_unloaded()
        assert follower.wait_ready().http.get("/readyz").status_code == 200
        assert is_from(tiny, ask_model(leader, "any"))
        wait_until_unloaded()
        save_model(tiny_model(seed=1), copy)
        assert "does not match node 0" in post_to_model(leader, "any").text
        save_model(tiny, copy)
        wait_for(lambda: post_to_model(leader, "any").is_success)
        assert is_from(tiny, ask_model(leader, "any"))


@pytest.mark.slow
@pytest.mark.parametrize("lacking", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_a_group_starts_though_a_node_lacks_the_first_model(lacking, tiny, tiny_folder, tmp_path):
    with Group() as group:
        early = group.start(lacking, *models_flags({"a": tmp_path / "none", "b": tiny_folder}))
        wait_for(lambda: "Waiting for node" in early.log)
        late = group.start(1 - lacking, *models_flags({"a": tiny_folder, "b": tiny_folder}))
        leader = (late if lacking else early).wait_ready()
        assert models_of(leader)["a"]["state"] == "failed"
        assert is_from(tiny, ask_model(leader, "b"))
        (tmp_path / "none").symlink_to(tiny_folder)
        wait_for(lambda: post_to_model(leader, "a").is_success)
        assert is_from(tiny, ask_model(leader, "a"))

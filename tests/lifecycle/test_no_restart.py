"""Updating the weights, releasing memory and resuming."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.gate import Gate
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.process import ServerProcess, wait_for
from tests.support.serving import ADMIN_FLAGS, PROMPT, admin, is_from, update


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def other_folder(other, tmp_path_factory):
    return save_model(other, tmp_path_factory.mktemp("second"))


@pytest.mark.parametrize("tp_size", [1, 2])
def test_an_update_under_load_never_serves_a_mix(tiny, tiny_folder, other, other_folder, tp_size):
    with (
        ServerProcess(tiny_folder, *ADMIN_FLAGS, "--tp", tp_size) as server,
        ThreadPoolExecutor() as pool,
    ):
        replies = [server.wait_ready().generate(PROMPT)]
        updated = pool.submit(update, server, other_folder)
        while not updated.done():
            replies += pool.map(lambda n: server.generate(PROMPT, max_new_tokens=n), (3, 30))
        assert updated.result().json()["success"], updated.result().text
        assert is_from(tiny, replies[0])
        assert all(is_from(tiny, reply) or is_from(other, reply) for reply in replies)
        assert is_from(other, server.generate(PROMPT))
        info = server.http.get("/model_info").json()
        assert (info["model_path"], info["weight_version"]) == (str(other_folder), "1")

        assert admin(server, "/release_memory_occupation").status_code == 200
        assert admin(server, "/resume_memory_occupation").status_code == 200
        assert is_from(other, server.wait_settled().generate(PROMPT))


def test_operations_take_turns_from_the_start_and_while_asleep(tiny_folder, other, other_folder):
    flags = (tiny_folder, *ADMIN_FLAGS, "--load-format", "dummy")
    with ServerProcess(*flags) as server, ThreadPoolExecutor() as pool:
        wait_for(server.startup)
        updates = pool.map(lambda _: update(server, tiny_folder).status_code, range(3))
        assert list(updates) == [200] * 3
        routes = ["/release_memory_occupation", "/resume_memory_occupation"] * 3
        assert {r.status_code for r in pool.map(lambda r: admin(server, r), routes)} == {200}
        assert admin(server, routes[0]).status_code == 200
        assert update(server, other_folder).status_code == 200
        assert server.http.get("/readyz").status_code == 503
        assert admin(server, routes[1]).status_code == 200
        assert is_from(other, server.wait_settled().generate(PROMPT))
        assert not server.http.get("/model_info").json()["dummy_weights"]


def test_a_failed_resume_stays_asleep_and_a_later_one_lets_the_files_go(
    tiny_folder, other, other_folder, tmp_path
):
    overflowing = tiny_model()
    with torch.no_grad():
        overflowing.model.norm.weight.fill_(torch.finfo(torch.float32).max)
    folder, gate = (
        copy_checkpoint(other_folder, tmp_path / "good"),
        Gate(tmp_path, "detach", armed=False),
    )
    with ServerProcess(tiny_folder, *ADMIN_FLAGS, env=gate.env) as server:
        admin(server.wait_settled(), "/release_memory_occupation")
        assert "on resume" in update(server, save_model(overflowing, tmp_path / "bad")).text
        refusal = admin(server, "/resume_memory_occupation")
        assert (refusal.status_code, "canary failed" in refusal.text) == (400, True)
        assert server.startup()["state"] == "sleeping"
        update(server, folder)
        gate.arm()
        assert admin(server, "/resume_memory_occupation").status_code == 200
        os.truncate(folder / "model.safetensors", 0)
        gate.open()
        assert is_from(other, server.wait_settled().generate(PROMPT))


def test_an_update_gives_up_on_requests_that_do_not_end(tiny, tiny_folder, other_folder):
    endless = {"max_new_tokens": None, "ignore_eos": True, "n": 64}
    with ServerProcess(tiny_folder, *ADMIN_FLAGS, "--watchdog-timeout", 1.5) as server:
        body = {"input_ids": [1], "sampling_params": endless, "stream": True}
        with server.wait_settled().http.stream("POST", "/generate", json=body):
            response = update(server, other_folder)
        assert (response.status_code, "still running" in response.text) == (400, True)
        assert is_from(tiny, server.generate(PROMPT))


def test_a_bad_update_leaves_the_old_weights_serving(tiny, tiny_folder, other_folder, tmp_path):
    poisoned = tiny_model(seed=2)
    with torch.no_grad():
        poisoned.model.layers[1].mlp.down_proj.weight[3, 3] = torch.inf
    cut = copy_checkpoint(other_folder, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 9000)
    refusals = {
        tmp_path / "nothing": "nothing",
        cut: "model.safetensors",
        save_model(poisoned, tmp_path / "inf"): "model.layers.1.mlp.down_proj.weight",
        save_model(tiny_model(num_hidden_layers=3), tmp_path / "deep"): "num_layers is 3, not 2",
    }
    gate = Gate(tmp_path, "commit", armed=False)
    with (
        ServerProcess(tiny_folder, *ADMIN_FLAGS, env=gate.env) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.wait_ready()
        for folder, cause in refusals.items():
            response = update(server, folder)
            assert (response.status_code, response.json()["success"]) == (400, False)
            assert cause in response.json()["message"]
            assert is_from(tiny, server.generate(PROMPT))

        gate.arm()
        updated = pool.submit(update, server, other_folder)
        gate.wait(server)
        held = pool.submit(server.generate, PROMPT)
        gate.fail_reads(str(other_folder))
        gate.open()
        assert "The old weights were restored" in updated.result().json()["message"]
        assert is_from(tiny, held.result())


def test_a_failed_update_with_no_way_back_stops_the_server(tiny_folder, other_folder, tmp_path):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    gate = Gate(tmp_path, "commit", armed=False)
    with ServerProcess(folder, *ADMIN_FLAGS, env=gate.env) as server, ThreadPoolExecutor() as pool:
        server.wait_settled()
        (folder / "model.safetensors").unlink()
        assert server.generate(PROMPT)["output_ids"]
        gate.arm()
        updated = pool.submit(update, server, other_folder)
        gate.wait(server)
        gate.fail_reads()
        gate.open()
        assert updated.result().status_code == 503
        assert server.process.wait(20) == 1
        assert "The old weights cannot be restored" in server.log.splitlines()[-1]


def test_sleep_gives_memory_back_and_waking_refuses_changed_files(smollm2_folder, tmp_path):
    folder = copy_checkpoint(smollm2_folder, tmp_path / "model")
    with ServerProcess(folder, *ADMIN_FLAGS) as server:
        text = server.wait_settled().generate("The capital of France is", max_new_tokens=1)["text"]
        (rank,) = server.ranks()
        awake = rank.memory_info().rss
        assert admin(server, "/release_memory_occupation").status_code == 200
        assert awake - rank.memory_info().rss > 269e6
        assert server.startup()["state"] == "sleeping"
        assert server.http.get("/readyz").status_code == 503
        assert server.http.get("/livez").status_code == 200
        assert server.http.post("/generate", json={"text": "Hi"}).status_code == 503

        weights = folder / "model.safetensors"
        status = weights.stat()
        weights.touch()
        refusal = admin(server, "/resume_memory_occupation")
        assert (refusal.status_code, "changed" in refusal.text) == (400, True)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert admin(server, "/resume_memory_occupation").status_code == 200
        wait_for(lambda: server.http.get("/readyz").status_code == 200)
        assert server.generate("The capital of France is", max_new_tokens=1)["text"] == text
        assert text == " Paris"

"""Real servers that start, update, sleep and switch from a bucket or the hub."""

import os
import shutil

import pytest

from tests.support.container import serving
from tests.support.editing import edit_tensors, shard, to_pickle, write_sums
from tests.support.fake_hub import NAME
from tests.support.gate import Gate
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.process import ServerProcess, run_command, wait_for
from tests.support.proxy import Answer
from tests.support.remote import HEADER, WEIGHTS, fetched_bytes, staging_files
from tests.support.s3 import SECRET
from tests.support.serving import ADMIN_FLAGS, PROMPT, admin, is_from, update

SLEEP, WAKE = "/release_memory_occupation", "/resume_memory_occupation"


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def other_folder(other, tmp_path_factory):
    return save_model(other, tmp_path_factory.mktemp("other"))


def phases(server):
    return {phase["name"]: phase for phase in (server.startup() or {"phases": []})["phases"]}


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_life_from_a_bucket(bucket, tiny, folder, other, other_folder, tp_size, tmp_path):
    gate = Gate(tmp_path, "import")
    shards, proxy = shard(folder, 4), bucket.proxy
    size = sum((folder / name).stat().st_size for name in shards)
    url, second = bucket.upload(folder), bucket.upload(other_folder, "second")
    headers = [min(HEADER, (folder / name).stat().st_size) for name in shards]
    # The last shard is held back until commit has been seen to run without it.
    proxy.holds = lambda r: shards[-1] in r.path and len(proxy.weight_spans()) > len(shards)
    with ServerProcess(url, *ADMIN_FLAGS, "--tp", tp_size, env=gate.env) as server:
        wait_for(lambda: phases(server).get("download", {}).get("state") == "running")
        gate.open()
        wait_for(lambda: phases(server).get("commit", {}).get("bytes_total"))
        assert phases(server)["download"]["state"] == "running"
        proxy.holds = lambda request: False
        assert is_from(tiny, server.wait_ready().generate(PROMPT))
        assert phases(server)["download"]["start_s"] < phases(server)["import"]["end_s"]
        assert fetched_bytes(proxy) == size + sum(headers)

        proxy.requests.clear()
        assert update(server, second).json()["success"]
        assert fetched_bytes(proxy) == (other_folder / WEIGHTS).stat().st_size + HEADER
        assert is_from(other, server.generate(PROMPT))

        assert admin(server, SLEEP).is_success
        proxy.fail(WEIGHTS, Answer(403))
        assert "refuses to read" in admin(server, WAKE).text
        assert admin(server, WAKE).is_success
        assert is_from(other, server.generate(PROMPT))

        broken = copy_checkpoint(other_folder, folder.parent / "broken")
        with edit_tensors(broken) as tensors:
            tensors["model.norm.weight"][3] = float("nan")
        assert f"in {url}-nan/model" in update(server, bucket.upload(broken, "model-nan")).text
        assert "hidden" not in update(server, f"{url}?sig=hidden").text + server.log
        assert is_from(other, server.generate(PROMPT))
        wait_for(lambda: not staging_files(server), 10)
        assert SECRET not in server.log + server.http.get("/server_info").text


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("serial", marks=pytest.mark.exhaustive),
        pytest.param("overlap", marks=pytest.mark.exhaustive),
        "stream",
    ],
)
def test_each_mode_starts_from_the_hub_and_fills_its_cache(hub, tiny, folder, resolve, mode):
    hub.publish(folder)
    with ServerProcess(NAME, "--startup-weight-load-mode", mode) as server:
        assert is_from(tiny, server.wait_ready().generate(PROMPT))
    hub.close()
    assert not resolve(NAME).weights.missing_bytes


@pytest.mark.slow
@pytest.mark.parametrize("has_cache", [False, True])
def test_models_take_turns(bucket, tiny, tiny_folder, other, other_folder, tmp_path, has_cache):
    models = [f"a={bucket.upload(tiny_folder, 'a')}", f"b={bucket.upload(other_folder, 'b')}"]
    cache = ["--download-dir", tmp_path / "downloads"] * has_cache
    with ServerProcess("--models", *models, "--max-loaded-models", 1, *cache) as server:
        server.wait_ready()
        for name, source in [("b", other), ("a", tiny)] * 2:
            sampling = {"temperature": 0, "max_new_tokens": 8}
            body = {"model": name, "input_ids": PROMPT, "sampling_params": sampling}
            assert is_from(source, server.http.post("/generate", json=body).json())
        assert len(bucket.proxy.weight_spans()) == 2 + (2 if has_cache else 5)
        wait_for(lambda: not staging_files(server), 10)


@pytest.mark.slow
def test_download_only_makes_the_start_local(bucket, tiny, tiny_folder, tmp_path):
    arguments = (bucket.upload(tiny_folder), "--download-dir", tmp_path / "downloads")
    result = run_command(*arguments, "--download-only")
    assert (result.returncode, result.stdout) == (0, f"{arguments[0]}\n"), result.stderr
    bucket.proxy.requests.clear()
    with ServerProcess(*arguments, *ADMIN_FLAGS) as server:
        assert is_from(tiny, server.wait_settled().generate(PROMPT))
        assert ("download" in phases(server), len(bucket.proxy.requests)) == (False, 1)
        assert admin(server, SLEEP).is_success
        shutil.rmtree(tmp_path / "downloads")
        assert admin(server, WAKE).is_success
        assert is_from(tiny, server.generate(PROMPT))


@pytest.mark.slow
def test_a_checked_pickle_starts_and_resumes_with_no_disk(bucket, tiny, folder):
    to_pickle(folder)
    write_sums(folder, "pytorch_model.bin")
    with ServerProcess(bucket.upload(folder), "--verify-checksums", *ADMIN_FLAGS) as server:
        assert is_from(tiny, server.wait_settled().generate(PROMPT))
        assert admin(server, SLEEP).is_success
        assert admin(server, WAKE).is_success
        assert is_from(tiny, server.wait_settled().generate(PROMPT))
        wait_for(lambda: not staging_files(server), 10)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["replaced", "stalled", "stopped"])
def test_a_start_that_waits_for_bytes_ends_cleanly(bucket, tiny_folder, other_folder, ending):
    bucket.proxy.holds = lambda request: WEIGHTS in request.path and request.span[1] > HEADER
    limit = 8 if ending == "stalled" else 300
    with ServerProcess(bucket.upload(tiny_folder), "--watchdog-timeout", limit) as server:
        if ending != "stalled":
            wait_for(lambda: phases(server).get("commit", {}).get("bytes_total"))
        if ending == "replaced":
            bucket.upload(other_folder)
            bucket.proxy.holds = lambda request: False
        elif ending == "stopped":
            server.process.terminate()
        assert server.process.wait(30) == (ending != "stopped")
        assert {"replaced": "has been replaced", "stalled": "No progress"}.get(
            ending, ""
        ) in server.log
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_restricted_pod_needs_nowhere_to_write(bucket, tiny, public_folder, container):
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("AWS_")]
    arguments = (
        bucket.upload(public_folder),
        "--device",
        "cpu",
        "--tp-size",
        2,
        "--download-dir",
        "/models",
    )
    with serving([*container, *variables], *arguments) as (server, _):
        assert is_from(tiny, server.wait_ready().generate(PROMPT))

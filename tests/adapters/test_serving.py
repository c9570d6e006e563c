"""Adapters in real servers: selecting, loading and unloading, and through updates and sleep."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import Engine, RequestError
from tests import simulator
from tests.support.adapter_requests import (
    GREEDY,
    assert_from,
    assert_serves,
    load_adapter,
    post,
    unload_adapter,
)
from tests.support.adapters import RECIPES, tune
from tests.support.fake_hub import NAME, FakeHub
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model
from tests.support.pooling import assert_close, hidden_states, save_embedder
from tests.support.process import ServerProcess, run_command, wait_for
from tests.support.scripted import error_of, metrics
from tests.support.serving import ADMIN_FLAGS, PROMPT, admin, update

CHAT = [{"role": "user", "content": "Hi"}]
SLOW = pytest.mark.slow


def listed(tuned):
    return ["--lora-paths", *(f"{name}={each.folder}" for name, each in tuned.items())]


def phases(server):
    return {phase["name"]: phase for phase in server.startup()["phases"]}


@pytest.fixture(scope="module")
def models(tiny, tuned):
    return {None: tiny} | {name: each.model for name, each in tuned.items()}


@pytest.fixture(scope="module")
def server(tiny_folder, tuned):
    flags = "--served-model-name", "base", "--tp", 2, "--chunked-prefill-size", 24, *ADMIN_FLAGS
    slots = "--max-loras", 2, "--max-loaded-loras", 4
    with ServerProcess(tiny_folder, *flags, *slots, *listed(tuned)) as server:
        yield server.wait_ready()


def test_two_ranks_give_pefts_logprobs(server, models):
    assert_serves(server, models)
    assert_serves(server, models, logprob_start_len=0)


@SLOW
@pytest.mark.parametrize(
    "mode", ["serial", "overlap", pytest.param("stream", marks=pytest.mark.exhaustive)]
)
def test_every_mode(tiny_folder, tuned, models, mode):
    with ServerProcess(tiny_folder, "--startup-weight-load-mode", mode, *listed(tuned)) as server:
        assert_serves(server.wait_ready(), models, logprob_start_len=0)
        assert phases(server)["adapters"]["end_s"] <= phases(server)["verify"]["start_s"]


@SLOW
@pytest.mark.parametrize("place", [pytest.param("cpu", marks=pytest.mark.exhaustive), "simulator"])
def test_a_hybrid_on_two_ranks_loads_one_among_running_requests(tmp_path, place):
    base = tiny_hybrid()
    flags, env = (simulator.FLAGS, simulator.environment()) if place == "simulator" else ((), None)
    flags = save_model(base, tmp_path / "base"), *flags, *ADMIN_FLAGS, "--enable-lora", "--tp", 2
    mine = tune(base, tmp_path / "mine", **RECIPES["all"])
    with ServerProcess(*flags, env=env) as server, ThreadPoolExecutor() as pool:
        endless = GREEDY | {"max_new_tokens": 900}
        running = pool.submit(post, server.wait_settled(), sampling_params=endless)
        wait_for(lambda: metrics(server.http)["requests_running"])
        assert load_adapter(server, "mine", mine.folder).is_success
        assert_serves(server, {"mine": mine.model, None: base})
        admin(server, "/abort_request", abort_all=True)
        assert_from(base, running.result().json())


def test_a_prefix_is_cached_for_its_own_adapter_alone(server):
    replies = [post(server, lora_path=n, cache_salt="new").json() for n in ("all", "", "head") * 2]
    assert [r["meta_info"]["cached_tokens"] > 0 for r in replies] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("all", "all"),
        ("base:head", "head"),
        ("any:head", "head"),
        ("base", None),
        ("default", None),
    ],
)
def test_the_models_name_selects_one(server, models, name, adapter):
    assert_from(models[adapter], post(server, model=name).json())


@pytest.mark.parametrize("name", ["haed", "base:haed", "gpt:7b", ""])
def test_an_unknown_name_never_gets_the_base_model(server, name):
    routes = {
        "/generate": {"text": "Hi"},
        "/v1/completions": {"prompt": "Hi", "stream": True},
        "/v1/chat/completions": {"messages": CHAT},
        "/v1/responses": {"input": "Hi"},
        "/v1/responses/input_tokens": {"input": CHAT},
        "/v1/messages": {"messages": CHAT},
        "/v1/messages/count_tokens": {"messages": CHAT},
        "/v1/embeddings": {"input": "Hi"},
        "/encode": {"text": "Hi"},
        "/v2/rerank": {"query": "Hi", "documents": ["Ho"]},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
        "/update_weights_from_disk": {"model_path": "x"},
    }
    for route, body in routes.items():
        assert (route, admin(server, route, model=name, **body).status_code) == (route, 404)
    error_of(server.http.get("/model_info", params={"model": name}), 404)


def test_no_adapter_can_take_the_name_that_means_the_base(server, tuned):
    error_of(load_adapter(server, "default", tuned["head"].folder), 400)


def test_each_protocol_selects_one_and_names_it(server):
    routes = {
        "/v1/completions": {"prompt": "Hi"},
        "/v1/chat/completions": {"messages": CHAT},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": CHAT},
    }
    before = metrics(server.http)["adapter_requests_total:head"]
    for route, body in routes.items():
        reply = server.http.post(route, json=body | {"model": "head", "max_tokens": 1})
        assert reply.json()["model"] == "head"
        assert server.http.post(
            route, json=body | {"lora_path": "head", "max_tokens": 1}
        ).is_success
    after = metrics(server.http)
    assert after["adapter_requests_total:head"] == before + 2 * len(routes)
    assert (after["adapters_loaded"], after["adapter_requests_active:head"]) == (3, 0)


def test_they_are_listed(server, tuned):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [
        ("base", None),
        *((name, "base") for name in tuned),
    ]
    assert server.http.get("/v1/models/head").json()["root"] == str(tuned["head"].folder)


def test_a_name_that_is_not_loaded_is_never_taken_as_a_path(server, tuned):
    assert error_of(post(server, lora_path=str(tuned["all"].folder)), 404)["param"] == "lora_path"
    assert error_of(post(server, model="base:other"), 404)["param"] == "model"
    assert error_of(post(server, lora_path=["all", "head"]), 400)["param"] == "lora_path"


def test_only_the_admin_loads_and_unloads(server):
    for route in ("/load_lora_adapter", "/unload_lora_adapter"):
        for path in (route, f"/v1{route}"):
            error_of(server.http.post(path, json={"lora_name": "all"}), 401)


def test_a_name_can_be_loaded_again_with_other_weights_and_no_new_graph(server, tuned, tmp_path):
    captured = phases(server)["capture"]
    for each in ("all", "patterns"):
        folder = copy_checkpoint(tuned[each].folder, tmp_path / each)
        assert load_adapter(server, "late", folder).json()["success"]
        shutil.rmtree(folder)
        assert_from(tuned[each].model, post(server, model="late").json())
        assert "--max-loaded-loras" in load_adapter(server, "fifth", tuned[each].folder).text
        assert unload_adapter(server, "late").json()["success"]
        error_of(post(server, model="late"), 404)
    assert phases(server)["capture"] == captured
    assert phases(server)["adapter.verify"]["state"] == "done"


def test_a_load_in_place_replaces_an_adapter_unless_it_is_refused(server, tuned, tmp_path):
    folder = tmp_path / "policy"
    for each in ("all", "patterns"):  # The second load comes at the limit of --max-loaded-loras.
        copy_checkpoint(tuned[each].folder, folder)
        assert load_adapter(server, "policy", folder, load_inplace=True).is_success
        shutil.rmtree(folder)
        error_of(load_adapter(server, "policy", folder, load_inplace=True), 400)
        assert_from(tuned[each].model, post(server, model="policy").json())
    assert unload_adapter(server, "policy").is_success


def test_a_running_request_outlasts_a_load_and_its_adapters_unloading(server, tuned):
    assert load_adapter(server, "brief", tuned["all"].folder).is_success
    body = {"input_ids": PROMPT, "lora_path": "brief", "return_logprob": True, "rid": "long"}
    body |= {"sampling_params": GREEDY | {"max_new_tokens": 4000}}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(post, server, **body)
        wait_for(lambda: metrics(server.http)["requests_running"])
        assert unload_adapter(server, "brief").is_success
        assert load_adapter(server, "brief", tuned["head"].folder).is_success
        assert_from(tuned["head"].model, post(server, model="brief").json())
        server.http.post("/abort_request", json={"rid": "long"})
        assert running.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert_from(tuned["all"].model, running.result().json())
    assert unload_adapter(server, "brief").is_success


@pytest.mark.parametrize(
    ("value", "cause"), [(torch.nan, "v_proj.lora_A.* not finite"), (3e38, "canary failed .* bad")]
)
def test_a_faulty_adapter_is_refused_and_harms_nothing(
    server, tuned, models, tmp_path, value, cause
):
    path = copy_checkpoint(tuned["all"].folder, tmp_path / "bad") / "adapter_model.safetensors"
    tensors = load_file(path)
    tensors["base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"].fill_(value)
    save_file(tensors, path)
    with pytest.raises(AssertionError, match=cause):
        assert (reply := load_adapter(server, "bad", path.parent)).is_success, reply.text
    error_of(post(server, lora_path="bad"), 404)
    assert_serves(server, models)


@pytest.mark.parametrize(("name", "cause"), [("all", "Unload it"), ("base", "name of a model")])
def test_a_name_that_is_taken(server, tuned, name, cause):
    assert cause in error_of(load_adapter(server, name, tuned["head"].folder), 400)["message"]


def test_they_last_through_an_update_and_sleep(server, tiny_folder, tuned, models, tmp_path):
    other = tiny_model(seed=1)
    on_other = tune(other, tmp_path / "adapter", **RECIPES["all"]).model
    assert update(server, save_model(other, tmp_path / "other")).is_success
    assert_serves(server, {None: other, "all": on_other})
    assert admin(server, "/release_memory_occupation").is_success
    assert "differs from the served" in load_adapter(server, "asleep", tuned["head"].folder).text
    assert update(server, tiny_folder).is_success
    assert load_adapter(server, "asleep", tuned["head"].folder).is_success
    assert admin(server, "/resume_memory_occupation").is_success
    assert_serves(server, models | {"asleep": models["head"]})
    assert unload_adapter(server, "asleep").is_success


@SLOW
def test_a_hub_adapter_is_downloaded_and_then_served_offline(tiny_folder, tuned, tmp_path):
    flags = tiny_folder, "--lora-paths", f"mine={NAME}"
    env = {"HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
    with FakeHub() as hub:
        hub.publish(tuned["all"].folder)
        env |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_nobody"}
        assert "mine: rank 8" in run_command(*flags, "--dry-run", env=env).stdout
        assert hub.downloads() == []
        result = run_command(*flags, "--download-only", env=env)
        assert result.returncode == 0, result.stderr
    with ServerProcess(*flags, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert_serves(server.wait_ready(), {"mine": tuned["all"].model})


@SLOW
def test_an_embedding_model_takes_adapters(tmp_path):
    base = save_embedder(tmp_path / "base")
    mine = tune(base, tmp_path / "mine", **RECIPES["all"])
    with ServerProcess(tmp_path / "base", *listed({"mine": mine})) as server:
        for name, model in {"mine": mine.model, "default": base}.items():
            body = {"model": name, "input": PROMPT}
            reply = server.wait_ready().http.post("/v1/embeddings", json=body).json()
            expected = hidden_states(model, PROMPT)[-1]
            assert_close(reply["data"][0]["embedding"], expected / expected.norm())


@SLOW
def test_a_faulty_adapter_fails_the_start(tiny_folder, tuned, tmp_path):
    path = copy_checkpoint(tuned["all"].folder, tmp_path / "bad") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1e39}))
    result = run_command(tiny_folder, "--warm-cache", "--lora-paths", f"bad={path.parent}")
    assert (result.returncode, "adapter bad" in result.stderr) == (1, True), result.stderr


def test_models_that_take_over_each_others_storage_keep_their_own(tiny_folder, tuned, tmp_path):
    other = tiny_model(seed=1)
    theirs = tune(other, tmp_path / "theirs", 7, **RECIPES["all"])
    folders = {"a": tiny_folder, "b": save_model(other, tmp_path / "b")}
    paths = {"a:x": tuned["all"].folder, "b:x": theirs.folder}
    with Engine(models=folders, max_loaded_models=1, lora_paths=paths) as engine:

        def ask(name):
            return engine.generate(PROMPT, GREEDY, model=name, return_logprob=True)

        engine.load_lora_adapter("y", theirs.folder, model="b")  # which has never been loaded
        for name, each in {"a:x": tuned["all"], "b:x": theirs, "y": theirs}.items():
            assert_from(each.model, ask(name))
        assert_from(tuned["all"].model, ask("a:x"))
        with pytest.raises(RequestError, match="Send BASE:NAME"):
            ask("x")
        engine.unload_lora_adapter("x")
        with pytest.raises(RequestError, match="There is no adapter 'a:x'"):
            ask("a:x")

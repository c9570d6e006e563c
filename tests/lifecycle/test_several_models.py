"""Models that are loaded on demand, in real ranks, against transformers' answers."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from launcher import Engine, RequestError, Settings
from launcher.lifecycle import watchdog
from launcher.settings.fields import each_model
from launcher.settings.parse import parse
from server.errors import UnavailableError, UsageError
from tests import simulator
from tests.support.faults.forked import generate, on_a_loop, two_ranks, until
from tests.support.gate import Gate
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.process import ServerProcess, run_command, wait_for
from tests.support.scripted import error_of, metrics
from tests.support.serving import ADMIN_FLAGS, PROMPT, admin, is_from
from tests.support.several_models import GREEDY, ask_model, models_flags, post_to_model

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def models(tiny):
    """`a` and `b` have one shape. `c` is of another family."""
    return {"a": tiny, "b": tiny_model(seed=1), "c": tiny_model("qwen3", 2, num_hidden_layers=3)}


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    """`b` has a template of its own, and its tokenizer has two digits the other way round."""
    saved = {name: save_model(each, tmp_path_factory.mktemp(name)) for name, each in models.items()}
    (saved["b"] / "chat_template.jinja").write_text("B{{ messages[0].content }}")
    tokenizer = json.loads((path := saved["b"] / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    path.write_text(json.dumps(tokenizer))
    return saved


def states(server):
    return {model["name"]: model["state"] for model in server.startup()["models"]}


def phases(server, name):
    (model,) = (each for each in server.startup()["models"] if each["name"] == name)
    return {phase["name"] for phase in model["phases"]}


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """Where a model will be."""
    return tmp_path_factory.mktemp("late") / "model"


@pytest.fixture(scope="module")
def server(folders, late):
    with ServerProcess(*models_flags(folders | {"late": late}, 1)) as server:
        yield server.wait_ready()


def test_each_model_answers_with_its_own_weights_and_no_others_prefix(server, models):
    for name in "cabacb":
        first, again = ask_model(server, name), ask_model(server, name)
        assert is_from(models[name], first) and is_from(models[name], again)
        assert first["meta_info"]["cached_tokens"] == 0 < again["meta_info"]["cached_tokens"]
        assert [key for key, state in states(server).items() if state == "ready"] == [name]
    assert is_from(models["a"], server.generate(PROMPT))  # no name means the first


def test_a_model_of_the_same_shape_is_committed_under_the_same_graphs(server):
    ask_model(server, "c"), ask_model(server, "a"), ask_model(server, "b")
    assert {"load.allocate", "load.capture", "load.verify"} <= phases(server, "a")
    assert {"load.commit", "load.verify"} <= phases(server, "b")
    assert not {"load.allocate", "load.capture"} & phases(server, "b")


def test_no_tokenizer_template_or_grammar_crosses_models(server):
    def tokens(name, **body):
        return server.http.post("/tokenize", json={"model": name, **body}).json()["tokens"]

    for name in "ab":
        reply = ask_model(server, name, regex="12", ignore_eos=False)
        assert (reply["text"], reply["output_ids"][:2]) == ("12", tokens(name, prompt="12"))
    assert tokens("a", prompt="12") == tokens("b", prompt="21")
    assert tokens("b", messages=CHAT) == tokens("b", prompt="BHi") != tokens("a", messages=CHAT)


ROUTES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/responses/input_tokens": {"input": CHAT},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/v1/embeddings": {"input": "Hi"},
    "/encode": {"text": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"abort_all": True},
    "/flush_cache": {},
    "/update_weights_from_disk": {"model_path": "x"},
    "/release_memory_occupation": {},
    "/resume_memory_occupation": {},
}


def test_every_route_takes_a_name_and_never_a_path(server, folders):
    for route, body in ROUTES.items():
        reply = admin(server, route, model=str(folders["b"]), **body)
        assert (route, reply.status_code) == (route, 404)
        assert "There is no model" in reply.json()["error"]["message"]
    for route in ("/v1/models/x", "/model_info?model=x", "/flush_cache?model=x"):
        assert error_of(server.http.get(route), 404)["param"] == "model"
    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        assert admin(server, route, model="c", **ROUTES[route]).json()["model"] == "c"
    assert server.http.get("/model_info?model=c").json()["model_type"] == "qwen3"
    assert server.http.get("/server_info").json()["model_path"] == str(folders["a"])


def test_states_and_metrics_are_by_model_and_reading_them_loads_none(server):
    ask_model(server, "c")
    before = metrics(server.http)
    ask_model(server, "b")
    for route in ("/health_generate", "/flush_cache", "/readyz", "/v1/models/c"):
        assert server.http.get(route).status_code == 200
    cards = {card["id"]: card["state"] for card in server.http.get("/v1/models").json()["data"]}
    assert (cards, cards["b"], cards["c"]) == (states(server), "ready", "unloaded")
    after = metrics(server.http)
    for series, growth in (("generation_tokens_total", 6), ("model_loads_total", 1)):
        assert [after[f"{series}:{n}"] - before[f"{series}:{n}"] for n in "bc"] == [growth, 0]
    assert (after["model_loaded:b"], after["model_loaded:c"]) == (1, 0)
    assert after["sglang:num_queue_reqs:c"] == 0


def test_a_failed_load_fails_only_its_own_requests_and_is_tried_again(
    server, models, folders, late
):
    ask_model(server, "a")
    assert str(late) in error_of(post_to_model(server, "late"), 503)["message"]
    assert (states(server)["late"], states(server)["a"]) == ("failed", "ready")
    assert server.http.get("/readyz").status_code == 200
    copy_checkpoint(folders["b"], late)
    wait_for(lambda: post_to_model(server, "late").status_code == 200)
    assert is_from(models["b"], ask_model(server, "late"))


def test_update_release_and_resume_act_on_the_model_that_is_named(server, models, folders):
    def update(name, to):
        return admin(server, "/update_weights_from_disk", model=name, model_path=str(folders[to]))

    ask_model(server, "a")
    assert "another model" in update("b", "c").json()["message"]
    assert "next request" in update("b", "a").json()["message"]
    reply = ask_model(server, "b")
    assert is_from(models["a"], reply)
    assert update("b", "b").json()["success"]
    assert is_from(models["b"], ask_model(server, "b"))
    versions = [each["meta_info"]["weight_version"] for each in (reply, ask_model(server, "a"))]
    assert versions == ["1", "0"]

    assert admin(server, "/release_memory_occupation", model="a").json()["success"]
    assert "asleep" in error_of(post_to_model(server, "a"), 503)["message"]
    assert is_from(models["c"], ask_model(server, "c"))
    assert admin(server, "/release_memory_occupation").json()["success"]
    assert server.http.get("/readyz").json()["state"] == "sleeping"
    loads_of_a = metrics(server.http)["model_loads_total:a"]
    assert admin(server, "/resume_memory_occupation").json()["success"]
    # Both were loaded when they were released, and only one has room.
    assert states(server) == dict.fromkeys(["a", "b", "late"], "unloaded") | {"c": "ready"}
    assert metrics(server.http)["model_loads_total:a"] == loads_of_a


def test_switches_leak_no_descriptor_thread_or_mapping(server):
    def held():
        for name in "abcabc":
            ask_model(server, name)
        wait_for(lambda: all(p["end_s"] for p in server.startup()["models"][2]["phases"]))
        time.sleep(0.1)  # the thread that answered has yet to end
        processes = [psutil.Process(server.process.pid), *server.ranks()]
        files = [each.path for p in processes for each in p.memory_maps() if "safet" in each.path]
        return [(each.num_fds(), each.num_threads()) for each in processes], files

    assert held() == held()


@on_a_loop
async def test_two_ranks_run_two_models_at_once_and_outlive_a_failed_load(models, folders, faults):
    async def check(name):
        tokens = await generate(server.models[name], PROMPT)
        assert is_from(models[name], {"output_ids": tokens})

    async with two_ranks(folders, faults, max_loaded_models=2) as server:
        await server.start()
        await asyncio.gather(*map(check, "abcabc"))
        for point in ("allocate", "read", "content"):
            await check("a"), await check("b")
            faults.arm(point, 1)
            with pytest.raises(UnavailableError, match=f"struck at {point}"):
                await check("c")
            await asyncio.gather(check("a"), check("b"))
            await server.models["c"].wake()
            await check("c")


@on_a_loop
async def test_a_rank_that_hangs_in_a_load_ends_every_model(folders, faults, skip_ten_minutes):
    async with two_ranks(folders, faults) as server:
        await server.start()
        server.spawn(watchdog.watch(server, 300))
        faults.arm("capture", 1, "hang")
        held = asyncio.create_task(generate(server.models["c"], PROMPT))
        await until(lambda: not faults.pending())
        await asyncio.sleep(0.3)  # for the last reports of the other phases
        skip_ten_minutes()
        with pytest.raises(UnavailableError, match=r"--watchdog-timeout\) during load\.capture"):
            await held
        assert {model.status for model in server.models.values()} == {server.state} == {"failed"}


@pytest.mark.slow
def test_others_run_during_a_load_and_a_drain_lets_it_end(models, folders, tmp_path):
    gate = Gate(tmp_path, "commit", armed=False)
    with (
        ServerProcess(*models_flags(folders), env=gate.env) as server,
        ThreadPoolExecutor() as clients,
    ):
        server.wait_ready()
        gate.arm()
        held = clients.submit(ask_model, server, "c")
        gate.wait(server)
        assert is_from(models["a"], ask_model(server, "a"))
        assert states(server) == {"a": "ready", "b": "unloaded", "c": "loading"}
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in server.log)
        gate.open()
        assert is_from(models["c"], held.result())
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_first_model_that_cannot_load_ends_only_a_server_with_no_other(models, folders, tmp_path):
    with ServerProcess(*models_flags({"bad": tmp_path} | folders)) as server:
        assert states(server.wait_ready())["bad"] == "failed"
        assert is_from(models["b"], ask_model(server, "b"))
    assert run_command(tmp_path, "--idle-timeout", 1, "--port", 0).returncode == 1
    assert run_command(*models_flags(folders | {"bad": tmp_path}), "--warm-cache").returncode == 1
    assert run_command(*models_flags(folders), "--warm-cache").stderr.count("Loaded ") == 2
    assert run_command(*models_flags(folders), "--dry-run").stdout.count("Mode: ") == 3


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_models_come_and_go_on_the_simulator_while_another_runs(models, folders, tp_size):
    flags = [*models_flags(folders, 2), *simulator.FLAGS, "--tp", tp_size]
    with ServerProcess(*flags, env=simulator.environment()) as server, ThreadPoolExecutor() as pool:
        server.wait_ready()
        switching = pool.submit(lambda: [(name, ask_model(server, name)) for name in "cbcab"])
        while not switching.done():
            assert is_from(models["a"], ask_model(server, "a"))
        assert all(is_from(models[name], reply) for name, reply in switching.result())
        for name in "acb":  # so that `b` takes the place of `a`
            assert is_from(models[name], ask_model(server, name))
        assert is_from(models["a"], ask_model(server, "a"))


def test_an_idle_model_is_released_and_the_next_request_loads_it(tiny, tiny_folder):
    with ServerProcess(
        tiny_folder, "--idle-timeout", 0.3, "--served-model-name", "a", *ADMIN_FLAGS
    ) as s:
        s.wait_ready()
        wait_for(lambda: s.http.get("/health_generate").is_success and states(s)["a"] == "unloaded")
        assert s.http.get("/readyz").status_code == 200
        assert is_from(tiny, ask_model(s, "any name"))
        assert metrics(s.http)["generation_tokens_total"] == 6
        assert admin(s, "/release_memory_occupation").json()["success"]
        assert "asleep" in error_of(post_to_model(s, "a"), 503)["message"]
        assert admin(s, "/resume_memory_occupation").json()["success"]
        assert is_from(tiny, ask_model(s, "a"))


@pytest.mark.slow
def test_an_engine_has_several_models(models, folders):
    with Engine(models=folders, max_loaded_models=1) as engine:
        replies = engine.generate([PROMPT] * 3, GREEDY, model=[*"cab"], progress_bar=False)
        assert all(map(is_from, map(models.get, "cab"), replies))
        assert engine.chat(CHAT, {"max_new_tokens": 1}, model="b")["model"] == "b"
        engine.release_memory_occupation(model="a")
        engine.update_weights_from_disk(folders["b"], model="a")
        engine.resume_memory_occupation(model="a")
        assert is_from(models["b"], engine.generate(PROMPT, GREEDY, model="a"))
        with pytest.raises(RequestError, match="no model 'd'"):
            engine.generate(PROMPT, model="d")


def test_models_are_given_as_flags_or_as_a_mapping(tmp_path):
    (config := tmp_path / "models.yaml").write_text("models:\n  a: s3://b/run=1\n  b: org/name\n")
    flags = parse(["--models", "a=s3://b/run=1", "b=org/name"], {})
    assert flags == parse(["--config", str(config)], {})
    given = [(each.served_model_name, each.model_path) for each in each_model(flags)]
    assert given == [("a", "s3://b/run=1"), ("b", "org/name")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": ["org/name"]}, "NAME=PATH"),
        ({"models": ["s3://b/run=1"]}, "NAME=PATH"),
        ({"models": {"a": None}}, "NAME=PATH"),
        ({"models": ["a=x", "a=y"]}, "two models named 'a'"),
        ({"models": ["a=x"], "model_path": "y"}, "--model-path"),
        ({"models": ["a=x", "b=y"], "revision": "main"}, "--revision cannot apply to several"),
        ({"max_loaded_models": 2}, "needs --models"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Settings(**settings)

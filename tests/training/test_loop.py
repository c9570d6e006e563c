"""A training loop against real servers: pauses, process groups, releases and lost senders."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from launcher import Engine, RequestError
from tests.support.adapters import tune
from tests.support.models import reference_logprobs, tiny_model
from tests.support.nodes import Group
from tests.support.process import ServerProcess, wait_for
from tests.support.sender import Sender

PROMPT = [3, 250, 17, 130]
BODY = {
    "input_ids": PROMPT,
    "sampling_params": {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
    "return_logprob": True,
}
SLOW = pytest.mark.slow


def assert_from(model, reply):
    tokens = reply["output_ids"]
    expected = reference_logprobs(model, PROMPT + tokens)[range(3, 7), tokens].tolist()
    logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(expected, abs=2e-4)


def halves(model):
    pairs = list(model.state_dict().items())
    return dict(pairs[::2]), dict(pairs[1::2])


class Trainer(Sender):
    def __init__(self, server, ranks=1):
        self.server = server
        super().__init__(self.post, ranks)
        assert self.joined.status_code == 200, self.joined.text

    def post(self, path, body=None):
        return self.server.http.post(path, json=body or {})

    def ok(self, path, **body):
        reply = self.post(path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def assert_serves(self, model):
        assert_from(model, self.ok("/generate", **BODY))

    def assert_refuses(self, cause):
        reply = self.post("/generate", BODY)
        assert reply.status_code == 503 and cause in reply.text, reply.text
        assert self.server.http.get("/readyz").status_code == 503


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=SLOW)])
def served(request, tiny_folder):
    with ServerProcess(tiny_folder, "--enable-admin-routes", "--tp", request.param) as server:
        yield server.wait_ready(), request.param


@pytest.fixture
def trainer(served, tiny_folder):
    trainer = Trainer(*served)
    trainer.ok("/update_weights_from_disk", model_path=str(tiny_folder))
    return trainer


def test_a_held_request_sees_only_the_whole_new_version(trainer):
    first, second = halves(new := tiny_model(seed=1))
    trainer.ok("/generate", **BODY)  # This leaves a prefix in the cache.
    with ThreadPoolExecutor() as pool:
        endless = BODY | {"sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
        with trainer.server.http.stream("POST", "/generate", json=endless | {"stream": True}) as s:
            next(lines := s.iter_lines())
            trainer.ok("/pause_generation")
            assert any("Aborted by /pause_generation" in line for line in lines)
        held = pool.submit(trainer.ok, "/generate", **BODY)
        versions = {trainer.send(half).json()["weight_version"] for half in (first, second)}
        assert not held.done()
        trainer.ok("/continue_generation")
        assert_from(new, held.result())
    assert versions == {held.result()["meta_info"]["weight_version"]}
    assert trainer.send(first, weight_version=40).status_code == 200
    assert trainer.server.http.get("/get_weight_version").json() == {"weight_version": "40"}
    assert trainer.server.http.get("/model_info").json()["load_format"] == "memory"
    trainer.ok("/destroy_weights_update_group", group_name=trainer.name)
    assert "There is no group" in trainer.announce(first).result().text


def test_a_refused_call_leaves_the_model_and_the_group(trainer, tiny):
    tensors = (new := tiny_model(seed=1)).state_dict()
    late_nan = tensors["lm_head.weight"].clone()
    late_nan[-1, -1] = torch.nan  # Only the last rank holds this.
    for wrong, cause in [
        ({"lm_head.weight": late_nan}, "not finite"),
        ({"x": late_nan}, "no place"),
    ]:
        reply = trainer.send(tensors | wrong)
        assert reply.status_code == 400 and cause in reply.json()["message"]
        trainer.assert_serves(tiny)
    assert trainer.send(tensors).status_code == 200
    trainer.assert_serves(new)


@SLOW
def test_a_refused_call_that_is_never_broadcast_ends_the_group(trainer, tiny):
    reply = trainer.announce({"x": torch.ones(1)}).result()
    assert "no place for x" in reply.text and "has left the group" in reply.text
    trainer.assert_serves(tiny)


def test_after_a_sender_dies_nothing_is_served_until_the_model_is_whole(trainer, served):
    first, second = halves(new := tiny_model(seed=1))
    trainer.ok("/pause_generation")
    trainer.send(first)
    reply = trainer.announce(second)
    trainer.broadcast(list(second.values())[:2])
    trainer.close()
    assert "The sender was lost" in reply.result().text
    assert "cannot serve yet" in trainer.post("/continue_generation").text
    trainer.assert_refuses("The sender was lost")
    trainer = Trainer(*served)
    missing = f"still lacks {len(first)} of its tensors, such as model.embed_tokens.weight."
    assert missing in trainer.send(second).text
    trainer.assert_refuses("until all of its weights have been sent")
    trainer.send(first)
    trainer.assert_serves(new)


def test_releasing_and_resuming_by_tags(trainer, tiny):
    release, resume = "/release_memory_occupation", "/resume_memory_occupation"
    trainer.ok(release)
    assert "is asleep" in trainer.send(tiny.state_dict()).text
    trainer.ok(resume, tags=["weights"])
    trainer.assert_refuses("KV pool")
    trainer.send((new := tiny_model(seed=1)).state_dict())
    trainer.ok(resume, tags=["kv_cache", "cuda_graph"])
    trainer.assert_serves(new)
    for tags in (["kv_cache"], ["cuda_graph"]):  # These keep the weights, which no file has.
        trainer.ok(release, tags=tags), trainer.ok(resume, tags=tags)
        trainer.assert_serves(new)
    trainer.ok(release, tags=["weights"])
    assert "still needs its weights" in trainer.ok(resume, tags=["weights"])["message"]
    trainer.assert_refuses("no file has the weights")
    trainer.send(tiny.state_dict())
    trainer.assert_serves(tiny)


def test_what_is_refused_at_once(trainer):
    group = {"master_address": "127.0.0.1", "master_port": 9, "rank_offset": 1, "world_size": 9}
    update = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]], "group_name": trainer.name}
    for path, body, cause in [
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]}, "pickle"),
        ("/pause_generation", {"mode": "in_place"}, "mode"),
        ("/init_weights_update_group", group, "NCCL needs a GPU"),
        ("/init_weights_update_group", group | {"rank_offset": 9}, "world_size must be"),
        ("/init_weights_update_group", group | {"group_name": trainer.name}, "already"),
        ("/update_weights_from_distributed", update | {"shapes": []}, "equally long"),
        ("/update_weights_from_distributed", update | {"dtypes": ["object"]}, "no weight has"),
    ]:
        reply = trainer.post(path, body)
        assert reply.status_code == 400 and cause in reply.text, reply.text


@SLOW
def test_weights_from_memory_are_neither_evicted_nor_released_for_being_idle(tiny, tiny_folder):
    models = {"a": str(tiny_folder), "b": str(tiny_folder)}
    with Engine(models=models, max_loaded_models=1, idle_timeout=0.2) as engine:
        engine.update_weights_from_tensor((new := tiny_model(seed=1)).state_dict(), model="b")
        time.sleep(0.6)
        with pytest.raises(Exception, match="no room beside b"):
            engine.generate(**BODY, model="a")
        assert_from(new, engine.generate(**BODY, model="b"))
        engine.update_weights_from_disk(tiny_folder, model="b")
        model = engine._client.context.lifecycle.models["b"]
        wait_for(lambda: model.status == "unloaded")
        assert_from(tiny, engine.generate(**BODY, model="b"))


@SLOW
def test_an_engine_with_an_adapter_and_a_draft_model(tiny, tiny_folder, tmp_path):
    new = tiny_model(seed=1)
    tuned = tune(new, tmp_path, r=2, target_modules=["q_proj"])
    settings = {
        "speculative_draft_model_path": str(tiny_folder),
        "lora_paths": {"a": str(tmp_path)},
    }
    with Engine(tiny_folder, **settings) as engine:
        engine.update_weights_from_tensor(tiny.named_parameters())
        engine.release_memory_occupation()
        engine.resume_memory_occupation(["weights"])
        engine.pause_generation(mode="wait")
        for half in halves(new):
            engine.update_weights_from_tensor(half, weight_version="step-1")
        engine.resume_memory_occupation(["kv_cache"])
        engine.continue_generation()
        assert_from(new, engine.generate(**BODY))
        assert_from(tuned.model, engine.generate(**BODY, lora_path="a"))
        without_names = new, new.parameters(), list(new.state_dict())
        for wrong in ({}, {"a": [1.0]}, {"a": torch.ones(1, device="meta")}, *without_names):
            with pytest.raises(RequestError):
                engine.update_weights_from_tensor(wrong)


@pytest.mark.exhaustive
def test_two_nodes(tiny_folder):
    with Group() as group:
        leader, _ = group.start_all(tiny_folder, "--enable-admin-routes")
        trainer = Trainer(leader.wait_ready(), ranks=2)
        trainer.send(tiny_model(seed=2).state_dict())
        trainer.ok("/release_memory_occupation")
        trainer.ok("/resume_memory_occupation", tags=["weights"])
        trainer.send((new := tiny_model(seed=1)).state_dict())
        trainer.ok("/resume_memory_occupation", tags=["kv_cache"])
        trainer.assert_serves(new)

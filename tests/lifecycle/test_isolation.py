"""One bad adapter or model fails alone, and an admin can repair it."""

import asyncio

import pytest

from server.core.protocol import Sampling
from server.errors import LaunchError, UnavailableError
from tests.support.adapters import RECIPES, tune
from tests.support.editing import edit_config
from tests.support.fake_hub import NAME
from tests.support.faults.forked import on_a_loop, only_model, two_ranks
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.serving import PROMPT, is_from
from tests.support.several_models import assert_model_matches

LORA = {"enable_lora": True, "max_loaded_models": 1}


async def ask_adapter(model, name):
    """Return the outputs of a request that holds its adapter while it waits, as a frontend does."""
    outputs, id = asyncio.Queue(), model.adapters.by_name[name].id
    model.adapters.users[id] += 1
    async with model.use() as served:
        sampling = Sampling(max_new_tokens=4, temperature=0)
        served.engine.submit(PROMPT, sampling, outputs.put_nowait, adapter=id)
    received = [await outputs.get()]
    while received[-1].finish is None:
        received.append(await outputs.get())
    return received


def tokens_of(outputs):
    return {"output_ids": [output.token for output in outputs]}


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    return tune(tiny, tmp_path_factory.mktemp("tuned"), **RECIPES["all"])


@pytest.mark.parametrize("how", ["evicted", "asleep"])
@on_a_loop
async def test_a_bad_adapter_of_a_model_that_is_not_loaded_fails_alone(
    tiny, tiny_folder, tuned, tmp_path, faults, how
):
    bad = tune(tiny, tmp_path / "bad", target_modules=["gate_proj", "up_proj", "down_proj"]).folder
    edit_config(bad, name="adapter_config.json", lora_alpha=1e30)
    async with two_ranks(dict.fromkeys("ab", tiny_folder), faults, **LORA) as server:
        await server.start()
        a, b = server.models.values()
        await (b.model() if how == "evicted" else a.sleep())
        await a.adapters.load("bad", str(bad), in_place=False)
        await a.adapters.load("good", str(tuned.folder), in_place=False)
        if how == "evicted":
            (refusal,) = await ask_adapter(a, "bad")
            assert (refusal.finish, "lora_alpha" in refusal.message) == ("unavailable", True)
        await a.wake()
        assert list(a.adapters.by_name) == ["good"]
        await assert_model_matches(a, tiny)
        assert is_from(tuned.model, tokens_of(await ask_adapter(a, "good")))


@on_a_loop
async def test_an_adapter_that_is_unloaded_while_a_request_waits_still_serves_it(
    tiny_folder, tuned, faults
):
    settings = {"lora_paths": [f"b:old={tuned.folder}"], "max_loaded_models": 1}
    async with two_ranks(dict.fromkeys("ab", tiny_folder), faults, **settings) as server:
        await server.start()
        b = server.models["b"]
        unloaded = asyncio.create_task(b.adapters.unload("old"))
        await asyncio.sleep(0)  # It takes its turn first, so the load has to wait for it.
        outputs = await ask_adapter(b, "old")
        await unloaded
        assert (b.adapters.by_name, is_from(tuned.model, tokens_of(outputs))) == ({}, True)


@on_a_loop
async def test_an_adapter_does_not_outlive_its_base(tiny_folder, tuned, tmp_path, faults):
    other = tiny_model("qwen3", 2, num_hidden_layers=3)
    folders = {"a": copy_checkpoint(tiny_folder, tmp_path / "a"), "b": tiny_folder}
    async with two_ranks(folders, faults, **LORA) as server:
        await server.start()
        a, b = server.models.values()
        await a.adapters.load("old", str(tuned.folder), in_place=False)
        await b.model()
        save_model(other, folders["a"])
        await assert_model_matches(a, other)
        assert a.adapters.by_name == {}


@pytest.mark.parametrize("was_asked_for", [False, True])
@pytest.mark.parametrize("lost", ["config.json", "tokenizer.json"])
@on_a_loop
async def test_an_update_repairs_a_model_whose_folder_is_broken(
    tiny, tiny_folder, tmp_path, faults, lost, was_asked_for
):
    folders = {"a": tiny_folder, "b": copy_checkpoint(tiny_folder, tmp_path / "b")}
    (folders["b"] / lost).unlink()
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        await server.start()
        b = server.models["b"]
        if was_asked_for:
            with pytest.raises(UnavailableError, match="failed to load"):
                await b.model()
        loaded = await b.update_weights(str(tiny_folder))
        await assert_model_matches(b, tiny)
        info = (await b.model()).info
        assert (loaded.weight_version, loaded.fingerprint) == ("1", info["fingerprint"])
        assert info["weight_version"] == "1"
        with pytest.raises(LaunchError, match="another model"):
            await b.update_weights(str(save_model(tiny_model("qwen3"), tmp_path / "other")))


@on_a_loop
async def test_an_update_takes_the_hubs_newest_commit_and_a_restart_only_a_verified_one(
    tiny, tiny_folder, tmp_path, faults, hub, resolve
):
    old, other = hub.publish(tiny_folder), tiny_model(seed=1)
    async with two_ranks(NAME, faults) as server:
        await server.start()
        model, new = only_model(server), hub.publish(save_model(other, tmp_path / "other"))
        faults.arm("content", 1)
        with pytest.raises(LaunchError, match="restored"):
            await model.update_weights(NAME)
        await assert_model_matches(model, tiny)
        assert resolve(NAME).commit == old
        assert (await model.update_weights(NAME)).commit == resolve(NAME).commit == new
        await assert_model_matches(model, other)

"""A request sees one whole version of a model: its weights, tokenizer, template and name."""

import asyncio
import json
import shutil

import pytest

from server.errors import LaunchError
from tests.support.faults.forked import on_a_loop, only_model, two_ranks, until
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.pooling import save_embedder, write_modules
from tests.support.several_models import assert_model_matches

CHAT = [{"role": "user", "content": "Hi"}]
ON_DEMAND_OR_NOT = pytest.mark.parametrize("settings", [{}, {"idle_timeout": 600}])


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def other_folder(other, tmp_path_factory):
    """It has a template of its own, and its tokenizer has two digits the other way round."""
    folder = save_model(other, tmp_path_factory.mktemp("other"))
    (folder / "chat_template.jinja").write_text("New {{ messages[0].content }}")
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    path.write_text(json.dumps(tokenizer))
    return folder


def text_side(served):
    tokenizer = served.tokenizer
    return tokenizer.backend.token_to_id("1"), tokenizer.chat_template.render(CHAT, True, {})


@ON_DEMAND_OR_NOT
@on_a_loop
async def test_an_update_brings_its_tokenizer_and_template_unless_it_has_none(
    tiny_folder, other_folder, tmp_path, faults, settings
):
    bare = without(copy_checkpoint(tiny_folder, tmp_path / "bare"), "token*", "*.jinja")
    async with two_ranks(tiny_folder, faults, **settings) as server:
        await server.start()
        model = only_model(server)
        first = await model.model()
        await model.update_weights(str(copy_checkpoint(tiny_folder, tmp_path / "same")))
        assert (await model.model()).tokenizer is first.tokenizer

        await model.update_weights(str(other_folder))
        expected = first.tokenizer.backend.token_to_id("2"), "New Hi"
        assert text_side(await model.model()) == expected
        await model.update_weights(str(bare))
        served = await model.model()
        assert (text_side(served), served.info["tokenizer_path"]) == (expected, str(other_folder))


def without(folder, *patterns):
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()
    return folder


@on_a_loop
async def test_an_update_keeps_each_part_that_it_lacks_even_when_it_is_read_again(
    tiny_folder, other_folder, tmp_path, faults
):
    no_vocabulary = without(copy_checkpoint(tiny_folder, tmp_path / "first"), "token*")
    (no_vocabulary / "chat_template.jinja").write_text("Only {{ messages[0].content }}")
    (no_vocabulary / "generation_config.json").write_text('{"top_k": 3}')
    only_vocabulary = copy_checkpoint(other_folder, tmp_path / "second")
    without(only_vocabulary, "*.jinja", "generation_config.json")

    async def parts(model):
        served = await model.model()
        return *text_side(served), served.tokenizer.sampling_defaults

    async with two_ranks(
        {"a": tiny_folder, "b": tiny_folder}, faults, max_loaded_models=1
    ) as server:
        await server.start()
        a, b = server.models.values()
        one, two = map((await a.model()).tokenizer.backend.token_to_id, "12")
        await a.update_weights(str(no_vocabulary))
        assert await parts(a) == (one, "Only Hi", {"top_k": 3})
        await a.update_weights(str(only_vocabulary))
        assert await parts(a) == (two, "Only Hi", {"top_k": 3})
        await b.model()
        shutil.rmtree(no_vocabulary)
        (only_vocabulary / "generation_config.json").write_text('{"top_k": 4}')
        assert await parts(a) == (two, "Only Hi", {"top_k": 4})


@on_a_loop
async def test_an_update_without_modules_keeps_the_pooling(tmp_path, faults):
    save_embedder(first := tmp_path / "first", seed=1)
    write_modules(first, Pooling={"pooling_mode_mean_tokens": True})
    bare = without(shutil.copytree(first, tmp_path / "bare"), "modules.json", "*sentence*.json")
    async with two_ranks(first, faults) as server:
        await server.start()
        task = (await only_model(server).model()).task
        await only_model(server).update_weights(str(bare))
        assert (task.pooling, (await only_model(server).model()).task) == ("mean", task)


@on_a_loop
async def test_a_request_never_straddles_an_update(tiny_folder, other_folder, faults):
    async with two_ranks(tiny_folder, faults) as server:
        await server.start()
        model = only_model(server)
        async with model.use() as admitted:  # It is still tokenizing, and has submitted nothing.
            update = asyncio.create_task(model.update_weights(str(other_folder)))
            await until(lambda: "update.pause" in server.group.activity())
            late = asyncio.create_task(model.model())
            await asyncio.sleep(0.1)
            assert (late.done(), model.current_model) == (False, admitted)
        await update
        assert (text_side(await late)[1], late.result().info["weight_version"]) == ("New Hi", "1")


@ON_DEMAND_OR_NOT
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@on_a_loop
async def test_a_resume_gives_back_the_released_version_or_nothing(
    tiny_folder, other, other_folder, tmp_path, faults, settings, name
):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    async with two_ranks(folder, faults, **settings) as server:
        await server.start()
        await server.sleep()
        shutil.copyfile(other_folder / name, folder / name)
        for _ in range(2):
            with pytest.raises(LaunchError, match=f"{name} has changed.* stays asleep"):
                await server.wake()
        await only_model(server).update_weights(str(other_folder))
        await server.wake()
        await assert_model_matches(only_model(server), other)


@on_a_loop
async def test_a_load_on_demand_gives_changed_files_a_new_version(
    tiny_folder, other, other_folder, tmp_path, faults
):
    folders = {"a": copy_checkpoint(tiny_folder, tmp_path / "a"), "b": tiny_folder}
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        await server.start()
        a, b = server.models.values()
        await b.model()
        assert (await a.model()).info["weight_version"] == "0"
        await b.model()
        shutil.copytree(other_folder, folders["a"], dirs_exist_ok=True)
        served = await a.model()
        assert (served.info["weight_version"], text_side(served)[1]) == ("1", "New Hi")
        await assert_model_matches(a, other)


@on_a_loop
async def test_an_idle_model_whose_config_has_gone_stays_loaded(
    tiny, tiny_folder, tmp_path, faults, caplog
):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    async with two_ranks(folder, faults, idle_timeout=0.05) as server:
        await server.start()
        (folder / "config.json").unlink()
        await until(lambda: "stays loaded" in caplog.text)
        await assert_model_matches(only_model(server), tiny)

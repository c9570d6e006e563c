"""What a switch of models keeps, reads again and survives, in two real ranks."""

import asyncio
import copy
import gc
import inspect
import os
import shutil

import pytest
import torch

from launcher.lifecycle import model_set
from server.errors import UnavailableError
from tests.support.faults.forked import generate, on_a_loop, two_ranks, until
from tests.support.models import save_model, tiny_model
from tests.support.serving import PROMPT
from tests.support.several_models import assert_model_matches

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def other():
    return tiny_model("qwen3", 2, num_hidden_layers=3)


def phases(model):
    return {phase["name"] for phase in model.report()["phases"] if phase["state"] == "done"}


def loaded(server):
    return [name for name, model in server.models.items() if model.status == "ready"]


@on_a_loop
async def test_the_next_models_are_read_ahead_and_again_when_a_file_changes(
    tiny_folder, other, tmp_path, faults, caplog
):
    folder = save_model(other, tmp_path / "b")
    folders = {"a": tiny_folder, "bad": tmp_path / "bad", "b": folder}
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        a, bad, b = server.models.values()
        await server.start()
        (allocate,) = (span for span in server.timeline.spans() if span.name == "allocate")
        assert "import" in [
            span.name for span in allocate.dependencies
        ]  # for the log's critical path
        await server.read_ahead()
        await until(lambda: "load.tokenizer" in phases(b))
        assert (loaded(server), bad.status) == (["a"], "unloaded")
        assert str(folders["bad"]) in caplog.text
        await assert_model_matches(b, other)
        assert not {"load.resolve", "load.tokenizer"} & phases(b)

        await generate(a, PROMPT)
        (folder / "chat_template.jinja").write_text("New {{ messages[0].content }}")
        assert (await b.model()).tokenizer.chat_template.render(CHAT, True, {}) == "New Hi"


@pytest.mark.parametrize(("most", "left"), [(None, ["c"]), (2, ["b", "c"])])
@on_a_loop
async def test_pools_that_fill_the_memory_make_room_unless_it_is_shared(
    tiny, tiny_folder, faults, most, left
):
    memory = {"mem_fraction_static": 0.02, "max_total_tokens": None, "max_loaded_models": most}
    async with two_ranks(dict.fromkeys("abc", tiny_folder), faults, **memory) as server:
        await server.start()
        for model in server.models.values():
            await assert_model_matches(model, tiny)
        assert loaded(server) == left


@on_a_loop
async def test_a_write_to_files_that_have_no_lease_ends_no_model(
    tiny, tiny_folder, other, tmp_path, faults
):
    folders = {"a": tiny_folder, "b": save_model(other, tmp_path / "b")}
    async with two_ranks(folders, faults) as server:
        await server.start()
        with open(folders["b"] / "model.safetensors", "r+b") as writer:
            for rank in (0, 1):
                faults.arm("detach", rank, "crawl")
            await assert_model_matches(server.models["b"], other)
            os.ftruncate(writer.fileno(), 0)
        await asyncio.gather(
            assert_model_matches(server.models["a"], tiny),
            assert_model_matches(server.models["b"], other),
        )


@on_a_loop
async def test_weights_that_are_not_finite_spoil_nothing_for_the_next_model(
    tiny, tiny_folder, tmp_path, faults
):
    spoiled = copy.deepcopy(tiny)
    with torch.no_grad():
        spoiled.model.layers[0].self_attn.k_proj.weight[0, 0] = torch.nan
    folders = {"a": tiny_folder, "nan": save_model(spoiled, tmp_path / "nan")}
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        await server.start()
        with pytest.raises(UnavailableError, match="k_proj"):
            await generate(server.models["nan"], PROMPT)
        await assert_model_matches(server.models["a"], tiny)


@on_a_loop
async def test_an_updated_model_needs_its_first_folder_no_more(
    tiny, tiny_folder, tmp_path, faults, monkeypatch
):
    monkeypatch.setattr(model_set, "_SPARE_TOKENIZERS", 1)
    folders = {"a": shutil.copytree(tiny_folder, tmp_path / "a")} | dict.fromkeys("bc", tiny_folder)
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        await server.start()
        await server.models["a"].update_weights(str(tiny_folder))
        shutil.rmtree(folders["a"])
        for name in "bca":
            await assert_model_matches(server.models[name], tiny)


def is_ours(thing):
    if inspect.isframe(thing):
        module = thing.f_globals.get("__name__")
    else:
        module = (thing if inspect.isfunction(thing) else type(thing)).__module__
    return str(module).startswith(("launcher.", "server."))


@on_a_loop
async def test_a_switch_leaves_the_front_no_cycles_to_collect(tiny_folder, faults):
    """The command collects so seldom that they would look like a leak."""
    async with two_ranks(dict.fromkeys("ab", tiny_folder), faults, max_loaded_models=1) as server:
        await server.start()
        await generate(server.models["b"], PROMPT)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            for name in "abab":
                await generate(server.models[name], PROMPT)
            gc.collect()
            # Other tests' servers may still have threads here, which make garbage of their own.
            assert [thing for thing in gc.garbage if is_ours(thing)] == []
        finally:
            gc.set_debug(0)
            gc.garbage.clear()

"""A model in a bucket, beside one that is serving."""

import asyncio

import pytest

from launcher.checkpoint.sources.bucket import store
from launcher.lifecycle import idle
from tests.support.faults.forked import Faults, on_a_loop, two_ranks, until
from tests.support.process import ServerProcess, wait_for
from tests.support.proxy import Answer
from tests.support.remote import HEADER, WEIGHTS, staging_files
from tests.support.serving import is_from
from tests.support.several_models import ask_model, assert_model_matches, post_to_model


@on_a_loop
async def test_a_bucket_takes_turns_with_a_folder(bucket, tiny, tiny_folder, tmp_path):
    folders = {"a": tiny_folder, "b": bucket.upload(tiny_folder)}
    async with two_ranks(folders, Faults(tmp_path), max_loaded_models=1) as server:
        await server.start()
        for name in "bab":
            await assert_model_matches(server.models[name], tiny)


@on_a_loop
async def test_an_outage_of_the_store_only_delays_an_idle_release(
    bucket, tiny_folder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(store, "LISTING_RETRIES", 0)
    monkeypatch.setattr(idle, "_RECHECK_SECONDS", 0.05)
    folders = {"a": bucket.upload(tiny_folder)}
    async with two_ranks(folders, Faults(tmp_path), idle_timeout=0.2) as server:
        await server.start()
        bucket.proxy.fail("list-type", *[Answer(503)] * 3)
        await until(lambda: server.models["a"].status == "unloaded")
    assert not bucket.proxy.faults
    assert caplog.text.count("stays loaded") == 1


@pytest.mark.slow
def test_a_download_that_stalls_fails_only_its_own_model(bucket, tiny, tiny_folder):
    bucket.proxy.holds = lambda request: WEIGHTS in request.path and request.span[1] > HEADER
    models = [f"a={tiny_folder}", f"b={bucket.upload(tiny_folder)}"]
    with ServerProcess("--models", *models, "--watchdog-timeout", 4) as server:
        assert "No progress" in post_to_model(server.wait_ready(), "b").text
        assert is_from(tiny, ask_model(server, "a"))
        wait_for(lambda: not staging_files(server), 10)
        bucket.proxy.holds = lambda request: False
        wait_for(lambda: post_to_model(server, "b").is_success)
        assert is_from(tiny, ask_model(server, "b"))


@on_a_loop
async def test_a_store_that_sends_no_weights_evicts_nothing(bucket, tiny, tiny_folder, tmp_path):
    bucket.proxy.holds = lambda request: WEIGHTS in request.path and request.span[1] > HEADER
    folders = {"a": tiny_folder, "b": bucket.upload(tiny_folder)}
    async with two_ranks(folders, Faults(tmp_path), max_loaded_models=1) as server:
        await server.start()
        a, b = server.models.values()
        held = asyncio.create_task(assert_model_matches(b, tiny))
        await until(lambda: b.versions.current and b.versions.current.footprint)
        await asyncio.sleep(0.2)
        await assert_model_matches(a, tiny)
        assert (a.report()["loads"], b.status) == (1, "loading")
        bucket.proxy.holds = lambda request: False
        await held

"""A later process answers from the prefixes that an earlier one saved, and with the same bits."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from launcher import Settings
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.resolve import resolve
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options
from launcher.worker.adapters import AdapterStore
from server.errors import UsageError
from tests.support.adapters import RECIPES, tune
from tests.support.engine import ignore_progress, load
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model
from tests.support.prefixes import SYSTEM_TOKENS, ask, entries
from tests.support.process import wait_for
from tests.support.speculation import ReferenceMtp


def saved_stats(engine):
    return engine._client.context.frontends.first.lifecycle.engine.stats.saved_prefixes


@pytest.fixture
def filled(start, store):
    with start() as engine:
        assert ask(engine, 0)[0] == 0
    return store


def test_the_answer_is_the_same_to_the_bit_and_the_files_are_private(start, filled, plain):
    with start() as engine, ThreadPoolExecutor() as pool:
        replies = list(pool.map(partial(ask, engine), (1, 2, 3)))
        assert replies == [(SYSTEM_TOKENS, answer) for answer in plain[1:]]
        assert saved_stats(engine).errors == 0
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in filled.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert len(entries(filled, "reused")) == 1


def test_a_start_restores_before_any_request_and_a_request_fetches_the_rest(start):
    with start() as engine:
        expected = [ask(engine, 0, system)[1] for system in (0, 0, 1, 2)]
    with start(max_total_tokens=1024) as engine:  # Half of this pool holds one prefix.
        wait_for(lambda: saved_stats(engine) and saved_stats(engine).restored_tokens >= 400)
        assert ask(engine, 0) == (416, expected[0])
        assert saved_stats(engine).restored_tokens == 400  # It was the reused one.
        for system in (1, 2):
            assert ask(engine, 0, system) == (416, expected[system + 1])


def test_a_running_replica_learns_from_another(start, plain):
    with start() as first, start() as second:
        assert ask(second, 0, system=1)[0] == 0
        ask(first, 0)
        wait_for(lambda: saved_stats(first).written_tokens >= SYSTEM_TOKENS)  # in the background
        assert ask(second, 1) == (SYSTEM_TOKENS, plain[1])


def test_other_weights_another_salt_or_dtype_are_misses(start, tiny_folder, tmp_path):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    other = save_model(tiny_model(seed=1), tmp_path / "other")
    with start(model_path=folder) as engine:
        ask(engine, 0, cache_salt="one")
    with start(model_path=folder, dtype="bfloat16") as engine:
        assert ask(engine, 0, cache_salt="one")[0] == 0
    with start(model_path=folder) as engine:
        assert [ask(engine, 1, cache_salt=salt)[0] for salt in ("two", "one")] == [0, SYSTEM_TOKENS]
        engine.update_weights_from_disk(str(other))
        assert ask(engine, 1, cache_salt="one")[0] == 0
        engine.update_weights_from_disk(str(folder))
        assert ask(engine, 2, cache_salt="one")[0] == SYSTEM_TOKENS
        engine.update_weights_from_tensor(tiny_model(seed=1).named_parameters())
        assert ask(engine, 2, cache_salt="one")[0] == 0


def test_weights_that_change_behind_their_fingerprint_fail_the_first_page(
    start, tiny_folder, tmp_path
):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    other = save_model(tiny_model(seed=1), tmp_path / "other")
    with start(model_path=folder) as engine:
        ask(engine, 0)
    shutil.copystat(weights := folder / "model.safetensors", other / weights.name)
    shutil.copy2(other / weights.name, weights)  # the same inode, size and time
    with start(model_path=folder) as engine:
        cached, answer = ask(engine, 1)
        assert cached <= 16 and "first page differs" in saved_stats(engine).last_error
        engine.flush_cache()
        assert ask(engine, 1) == (0, answer)


def test_an_adapter_is_known_by_its_content(start, tiny, tmp_path):
    one, two = (tune(tiny, tmp_path / str(seed), seed, **RECIPES["all"]).folder for seed in (1, 2))
    with start(lora_paths={"x": one}) as engine:
        _, expected = ask(engine, 0, lora_path="x")
    with start(lora_paths={"x": two, "y": one}) as engine:
        assert [ask(engine, 0, lora_path=name)[0] for name in (None, "x")] == [0, 0]
        assert ask(engine, 0, lora_path="y") == (416, expected)


@pytest.mark.exhaustive
def test_an_adapters_own_embedding_is_part_of_its_content(start, tiny, tmp_path):
    one = tune(tiny, tmp_path / "one", modules_to_save=["embed_tokens"]).folder
    two = copy_checkpoint(one, tmp_path / "two")
    tensors = load_file(file := two / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.weight"].neg_()
    save_file(tensors, file)
    with start(lora_paths={"x": one}) as engine:
        _, expected = ask(engine, 0, lora_path="x")
    with start(lora_paths={"x": two, "y": one}) as engine:
        assert ask(engine, 0, lora_path="x")[0] == 0
        assert ask(engine, 0, lora_path="y") == (416, expected)


def test_no_first_page_is_computed_with_an_adapter_before_its_check(tiny, tiny_folder, tmp_path):
    """Until then the runner may have no adapter cache, and would compute the base model's page."""
    folder = tune(tiny, tmp_path / "adapter", **RECIPES["all"]).folder
    settings = Settings(model_path=str(tiny_folder), lora_paths={"x": str(folder)})
    base = resolve(checkpoint_options(settings))
    (opened,), capacity = open_listed(base, [("x", str(folder))])
    plan, digests = base.weights.plan, {}
    runner = load(plan, lora=capacity, max_total_tokens=1024).runner
    store = AdapterStore(runner.device.ops, digests)
    store.read({1: opened.fetch(Progress())}, plan.spec(), plan.dtype, ignore_progress)
    assert digests == {}
    store.check([1], runner)
    assert list(digests) == [1]
    store.drop(1, runner)
    assert digests == {}


@pytest.mark.parametrize("speculation", [None, "NEXTN"])
def test_a_hybrid_restores_its_state_where_earlier_processes_diverged(start, tmp_path, speculation):
    ReferenceMtp(model := tiny_hybrid()).save(folder := save_model(model, tmp_path / "model"))
    start = partial(start, model_path=folder, speculative_algorithm=speculation)
    with start() as engine:
        _, expected = ask(engine, 0)
    with start() as engine:
        assert ask(engine, 0) == (SYSTEM_TOKENS, expected)
        engine.flush_cache()
        system = [*range(100)] * 3
        questions = [[*system, *[token] * 50] for token in (1, 2, 3)]
        engine.generate(questions[0], {"max_new_tokens": 1})
    for question, cached in zip(questions[1:], (0, 288), strict=True):
        with start() as engine:
            reply = engine.generate(question, {"max_new_tokens": 1})
            assert reply["meta_info"]["cached_tokens"] in ((cached,) if cached else (0, 16))


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "delete"])
def test_a_damaged_entry_is_a_miss_and_is_saved_again(start, filled, plain, damage):
    first, second = entries(filled)
    content = bytearray(second.read_bytes())
    content[len(content) // 2] ^= 1
    replacements = {"flip": content, "cut": content[:100], "swap": first.read_bytes()}
    second.write_bytes(replacements[damage]) if damage in replacements else second.unlink()
    with start() as engine:
        assert ask(engine, 1) == (256, plain[1])
    with start() as engine:
        assert ask(engine, 2) == (SYSTEM_TOKENS, plain[2])


def test_a_flush_ends_the_hits_of_this_process_and_of_later_ones(start, filled):
    with start() as engine:
        assert ask(engine, 1)[0] == SYSTEM_TOKENS
        engine.flush_cache()
        assert entries(filled) == []
        assert ask(engine, 1)[0] == 0
        engine.release_memory_occupation()
        wait_for(partial(entries, filled))
        engine.flush_cache()
        engine.resume_memory_occupation()
        assert ask(engine, 1)[0] == 0


@pytest.mark.parametrize("tags", [None, ["kv_cache"]])
def test_a_resume_finds_what_the_release_saved(start, plain, tags):
    with start() as engine:
        ask(engine, 0)
        engine.release_memory_occupation(tags)
        engine.resume_memory_occupation(tags)
        assert ask(engine, 1) == (SYSTEM_TOKENS, plain[1])


def test_the_store_keeps_to_its_limit_and_keeps_the_reused_prefix(start, store):
    start = partial(start, prefix_cache_gb=0.001)  # for about four of these prefixes
    with start() as engine:
        for system in (0, 0):
            ask(engine, 0, system)
        wait_for(partial(entries, store, "reused"))
        for system in range(1, 12):
            ask(engine, 0, system)
    assert 2**29 < 1000 * sum(path.stat().st_size for path in entries(store)) <= 2**30
    with start() as engine:
        assert ask(engine, 1)[0] == SYSTEM_TOKENS


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_store_that_takes_nothing_costs_only_speed(start, store, faults, plain, fault, capfd):
    (faults / "full" if fault == "full" else store).touch()
    with start() as engine:
        assert ask(engine, 0) == (0, plain[0])
        wait_for(lambda: saved_stats(engine).errors)
        assert ask(engine, 1) == (SYSTEM_TOKENS, plain[1])
        assert ("not deleted" in engine.flush_cache()["message"]) == (fault != "full")
    cause = "No space left on device" if fault == "full" else "Not a directory"
    assert capfd.readouterr().err.count(f"{cause}. This costs only speed.") == 1


@pytest.mark.exhaustive
def test_torchs_attention_restores_too(start):
    for cached in (0, SYSTEM_TOKENS):
        with start(attention_backend="torch_native", dtype="bfloat16") as engine:
            assert ask(engine, cached // 100)[0] == cached


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix_cache_gb": 1}, "needs --prefix-cache-dir"),
        ({"prefix_cache_dir": "x", "disable_radix_cache": True}, "turns off"),
        ({"prefix_cache_dir": "https://host/x"}, "not a bucket's URL"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Settings(**settings)

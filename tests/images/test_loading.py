"""The vision tower's way from the files to verified weights, through the real lifecycle."""

import asyncio
import copy
import json
import shutil
from contextlib import asynccontextmanager

import pytest
import torch
from safetensors.torch import save_file

from launcher.checkpoint.prefetch import planned_ranges
from launcher.checkpoint.report import dry_run_report
from launcher.engine_weights import _tensor_file
from launcher.lifecycle import tower as tower_stage
from launcher.worker.loaded_model import resident_bytes
from launcher.worker.weights.storage import lay_out
from server.core.protocol import Pixels, PromptImage, Sampling
from server.errors import LaunchError, UnavailableError
from tests.support import editing, engine, nodes, vision
from tests.support.fake_hub import NAME
from tests.support.faults.forked import Faults, generate, on_a_loop, only_model, two_ranks, until
from tests.support.models import reference_logprobs
from tests.support.process import run_command
from tests.support.serving import ADMIN_FLAGS, admin

SIDE, PATCH = 2 * vision.TOKEN_PIXELS, vision.TOWER["patch_size"]
RGB = torch.randint(256, (SIDE, SIDE, 3), generator=torch.Generator().manual_seed(0)).byte()
PIXELS = Pixels(
    height=SIDE, width=SIDE, rgb=RGB.numpy().tobytes(), scale=(1 / 128,) * 3, offset=(-1.0,) * 3
)
IMAGE = PromptImage(start=2, rows=2, columns=2, digest=bytes(16), pixels=PIXELS)
PROMPT = [5, vision.VISION_START, *[vision.IMAGE_PAD] * 4, vision.VISION_END, 9]
TEXT = [3, 250, 17, 130]
BIAS = "model.visual.merger.linear_fc2.bias"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    model = vision.tiny_vision_model()
    return model, vision.save_vision_model(model, tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    """The same decoder with another tower, so that only an image tells the two apart."""
    model = copy.deepcopy(old[0])
    model.model.visual = vision.tiny_vision_model(seed=1).model.visual
    return model, vision.save_vision_model(model, tmp_path_factory.mktemp("new"))


@pytest.fixture
def folder(old, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(old[1], tmp_path / "model")


@pytest.fixture
def faults(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.ipc.rank_group._PEER_ERROR_DELAY", 0)
    (tmp_path / "faults").mkdir()
    return Faults(tmp_path / "faults")


@pytest.fixture
def patient(monkeypatch):
    """Make the tower wait until something asks for it."""
    monkeypatch.setattr(tower_stage, "_HEAD_START", 3600)


@asynccontextmanager
async def started(folder, faults, **settings):
    async with two_ranks(str(folder), faults, **settings) as server:
        await server.start()
        yield only_model(server)


def phases(model):
    return {phase["name"]: phase["state"] for phase in model.timeline.report()}


async def assert_sees_as(model, reference):
    """Send an image as a request does, and compare the answer with transformers'."""
    outputs, sampling = asyncio.Queue(), Sampling(max_new_tokens=1, temperature=0)
    async with model.use() as served:
        await served.vision.wait_until_verified()
        served.engine.submit(PROMPT, sampling, outputs.put_nowait, images=(IMAGE,), logprobs=0)
    output = await outputs.get()
    patches = (RGB / 128 - 1).view(2, 2, PATCH, 2, 2, PATCH, 3).permute(0, 3, 1, 4, 6, 2, 5)
    values = patches.unsqueeze(5).expand(2, 2, 2, 2, 3, 2, PATCH, PATCH).reshape(16, -1)
    expected = vision.reference_image_logprobs(reference, PROMPT, values, torch.tensor([[1, 4, 4]]))
    assert output.logprobs.logprob == pytest.approx(expected[-1, output.token].item(), abs=2e-4)


async def assert_serves_only_text(model, reference, cause):
    with pytest.raises(UnavailableError, match=cause):
        await assert_sees_as(model, reference)
    tokens = await generate(model, TEXT)
    assert tokens == reference_logprobs(reference, TEXT + tokens).argmax(1)[3:-1].tolist()


async def send(model, named_tensors):
    with _tensor_file(named_tensors) as (tensors, source):
        return await model.trainer.update(tensors, source, None, lambda: None)


def part_of(reference, *, tower):
    return {name: t for name, t in reference.state_dict().items() if (".visual." in name) == tower}


def give_tower_a_shard(folder):
    tensors = editing.take_tensors(folder)
    files = {name: f"{'tower' if '.visual.' in name else 'text'}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def spoil(folder):
    with editing.edit_tensors(folder) as tensors:
        tensors[BIAS][3] = torch.nan
    return folder


# The plan


def test_the_tower_is_reserved_but_nothing_before_ready_reads_it(old, resolve):
    snapshot, text = resolve(str(old[1])), resolve(str(old[1]), language_model_only=True)
    plan, text_plan = snapshot.weights.plan, text.weights.plan
    assert planned_ranges(plan) == planned_ranges(text_plan)
    assert text_plan.tower is text_plan.config.vision is text.tower_error is None
    assert snapshot.tower.preprocessor["image_mean"] == [0.5, 0.4, 0.3]
    assert "vision tower" in dry_run_report(snapshot) and "encoder" not in dry_run_report(snapshot)
    device = engine.cpu()
    sizes = [
        resident_bytes(p, lay_out(p, device), engine.CONFIG, device, None)
        for p in (plan, text_plan)
    ]
    assert sizes[0] - sizes[1] == sum(t.nbytes for t in part_of(old[0], tower=True).values())


def test_an_embedding_model_and_a_draft_have_no_tower(old, resolve):
    assert resolve(str(old[1]), is_embedding=True).weights.plan.tower is None
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(old[1])}
    plan = resolve(str(old[1]), **draft).weights.plan
    assert plan.tower and plan.draft.config.vision is None


def test_the_whole_processors_config_wins(folder, resolve):
    before = resolve(str(folder))
    (folder / "processor_config.json").write_text('{"image_processor": {"merge_size": 2}}')
    assert resolve(str(folder)).tower.preprocessor == {"merge_size": 2}
    with pytest.raises(LaunchError, match=r"processor_config\.json has appeared"):
        before.check_unchanged()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", f"lack {BIAS}"),
        ("misshapen", "has the shape [5]"),
        ("extra", "has no place for model.visual.extra"),
        ("shard", "tower.safetensors is missing"),
        ("header", "tower.safetensors"),
        ("config", "hidden_act"),
        ("preprocessor", "is not valid JSON"),
    ],
)
def test_a_tower_that_cannot_be_planned_leaves_a_model_for_text(folder, resolve, fault, cause):
    with editing.edit_tensors(folder) as tensors:
        if fault == "missing":
            del tensors[BIAS]
        elif fault in ("misshapen", "extra"):
            tensors[BIAS if fault == "misshapen" else "model.visual.extra"] = torch.ones(5)
    give_tower_a_shard(folder)
    if fault == "shard":
        (folder / "tower.safetensors").unlink()
    elif fault == "config":
        editing.edit_config(folder, vision_config=vision.TOWER | {"hidden_act": "relu"})
    elif fault in ("header", "preprocessor"):
        name = "tower.safetensors" if fault == "header" else "preprocessor_config.json"
        (folder / name).write_text("{")
    snapshot = resolve(str(folder))
    assert cause in snapshot.tower_error and cause in dry_run_report(snapshot)
    assert snapshot.weights.plan == resolve(str(folder), language_model_only=True).weights.plan


def test_a_conversion_without_the_tower_still_opens(folder, tmp_path):
    editing.to_pickle(folder)
    settings = {"load_format": "npcache", "cache_dir": tmp_path / "cache"}
    assert engine.plan_for(folder, language_model_only=True, **settings).tower is None
    assert engine.plan_for(folder, **settings).tower.format == "npcache"
    (path,) = tmp_path.glob("cache/npcache/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["arrays"] = [a for a in manifest["arrays"] if "visual" not in a["tensors"][0]["name"]]
    path.write_text(json.dumps(manifest))
    plan = engine.plan_for(folder, **settings)
    assert (plan.format, plan.tower) == ("npcache", None)


# The stage


@on_a_loop
async def test_text_is_served_first_and_an_early_image_is_held(old, faults, patient):
    async with started(old[1], faults) as model:
        await generate(model, TEXT)
        assert (phases(model)["tower.wait"], phases(model)["tower.commit"]) == (
            "running",
            "pending",
        )
        await assert_sees_as(model, old[0])
        assert phases(model)["tower.verify"] == "done"
        await model.sleep()
        await model.wake()
        await assert_sees_as(model, old[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"startup_weight_load_mode": "serial"},
        {"startup_weight_load_mode": "overlap"},
        {"startup_weight_load_mode": "stream"},
        {"weight_loader_disable_mmap": True},
        {"load_format": "fastsafetensors"},
        {"load_format": "pt"},
        {"load_format": "npcache"},
        {"verify_checksums": True},
    ],
    ids=str,
)
@on_a_loop
async def test_every_mode_and_format(old, folder, faults, tmp_path, settings):
    if settings.get("load_format") in ("pt", "npcache"):
        editing.shard(folder, suffix=".bin", stem="pytorch_model")
    elif "verify_checksums" in settings:
        give_tower_a_shard(folder)
        editing.write_sums(folder, "text.safetensors", "tower.safetensors")
    async with started(folder, faults, cache_dir=tmp_path / "cache", **settings) as model:
        await assert_sees_as(model, old[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_tower_quantized", [False, True])
@on_a_loop
async def test_a_quantized_checkpoint(old, folder, faults, is_tower_quantized):
    with editing.edit_tensors(folder) as tensors:
        names = [name for name in tensors if ".visual." in name]
        plain = [name for name in names if not is_tower_quantized or "patch_embed" in name]
        kept = {name: tensors.pop(name) for name in plain}
    restored = editing.to_fp8(folder, "fp8", "channel") | kept
    with editing.edit_tensors(folder) as tensors:
        tensors.update(kept)
    reference = copy.deepcopy(old[0])
    reference.load_state_dict(restored)
    async with started(folder, faults) as model:
        await assert_sees_as(model, reference)
        await send(model, tensors)
        await assert_sees_as(model, reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_same", [True, False])
def test_each_node_loads_its_own_tower_and_they_must_agree(old, new, is_same):
    with nodes.Group() as group:
        leader = group.start(0, "--model-path", old[1], *ADMIN_FLAGS)
        follower = group.start(1, "--model-path", (old if is_same else new)[1])
        leader.wait_ready()
        nodes.wait_for_phase(leader, "tower.verify", "done" if is_same else "failed")
        assert nodes.phases(follower.startup())["tower.commit"] == "done"
        assert len(leader.generate(TEXT, ignore_eos=True)["output_ids"]) == 8
        assert ("does not match node 0" in leader.log) != is_same
        assert admin(leader, "/release_memory_occupation").status_code == 200
        assert admin(leader, "/resume_memory_occupation").status_code == 200
        nodes.wait_for_phase(leader, "tower.verify", "done" if is_same else "failed")


@pytest.mark.exhaustive
@on_a_loop
async def test_dummy_weights_have_a_tower(old, faults):
    async with started(old[1], faults, load_format="dummy") as model, model.use() as served:
        await served.vision.wait_until_verified()
        assert phases(model)["tower.verify"] == "done"


@on_a_loop
async def test_updates_from_disk(old, new, folder, faults, patient, tmp_path):
    async with started(spoil(folder), faults) as model:
        await assert_serves_only_text(model, old[0], f"{BIAS} .* not finite")
        assert phases(model)["tower.commit"] == "failed"
        await model.update_weights(str(folder))  # There is no working tower to lose.
        await model.update_weights(str(update := shutil.copytree(new[1], tmp_path / "update")))
        shutil.rmtree(update)
        await assert_sees_as(model, new[0])
        with pytest.raises(LaunchError, match=f"{BIAS} .* not finite"):
            await model.update_weights(str(folder))
        with editing.edit_tensors(folder) as tensors:
            del tensors[BIAS]
        with pytest.raises(LaunchError, match=f"cannot replace the old one.* lack {BIAS}"):
            await model.update_weights(str(folder))
        await assert_sees_as(model, new[0])

        paused = asyncio.Event()
        updating = asyncio.create_task(model.update_weights(str(old[1]), None, paused.set))
        await paused.wait()
        await assert_sees_as(model, old[0])  # held by the update, and then for its tower
        await updating


@pytest.mark.exhaustive
@on_a_loop
async def test_a_failure_on_one_rank_fails_only_images(old, faults, patient):
    async with started(old[1], faults) as model:
        faults.arm("read", 1)
        await assert_serves_only_text(model, old[0], "Rank 1 failed during .*tower.commit")
        await send(model, part_of(old[0], tower=True))
        await assert_sees_as(model, old[0])


@pytest.mark.exhaustive
@on_a_loop
async def test_a_read_that_hangs_fails_only_images(old, faults, patient):
    async with started(old[1], faults, watchdog_timeout=1) as model:
        faults.arm("read", 0, "hang")
        await assert_serves_only_text(model, old[0], "No progress for 1 s .* tower.commit")


@on_a_loop
async def test_a_trainer_writes_the_tower_or_leaves_it_frozen(old, new, faults, patient):
    decoder, tower = part_of(new[0], tower=False), part_of(new[0], tower=True)
    async with started(old[1], faults) as model:
        await send(model, decoder)
        await model.sleep()
        await model.wake()
        await send(model, decoder)
        await assert_sees_as(model, old[0])  # The frozen tower has come from the files again.

        with pytest.raises(LaunchError, match="not finite"):
            await send(model, tower | {BIAS: tower[BIAS] * torch.nan})
        await assert_sees_as(model, old[0])
        await model.trainer.pause(lambda: None)
        held = asyncio.create_task(assert_sees_as(model, new[0]))
        await send(model, {BIAS: tower.pop(BIAS)})
        await send(model, tower)
        await model.trainer.continue_generation()
        await held

        await model.sleep()
        await model.wake()
        await send(model, decoder | tower)
        await assert_serves_only_text(model, new[0], "lacks 1 of the tensors")
        await send(model, part_of(new[0], tower=True))
        await assert_sees_as(model, new[0])
        await model.update_weights(str(old[1]))
        await assert_sees_as(model, old[0])


@on_a_loop
async def test_storage_is_handed_over_without_its_tower(old, new, folder, faults, patient):
    folders = {"old": str(old[1]), "new": str(new[1]), "spoilt": str(spoil(folder))}
    async with two_ranks(folders, faults, max_loaded_models=1) as server:
        await server.start()
        models = server.models
        await assert_sees_as(models["new"], new[0])  # which cancels the first model's stage
        assert "load.allocate" not in phases(models["new"])
        await assert_serves_only_text(models["spoilt"], old[0], "not finite")
        await assert_sees_as(models["old"], old[0])


# Remote stores


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_cached", [True, False])
@on_a_loop
async def test_a_buckets_tower_is_fetched_after_ready(
    old, faults, patient, bucket, resolve, tmp_path, is_cached
):
    url, cache = (
        bucket.upload(old[1]),
        {"download_dir": str(tmp_path / "objects")} if is_cached else {},
    )
    async with started(url, faults, **cache) as model:
        await until(lambda: phases(model).get("tower.wait") == "running")
        if is_cached:  # The decoder's entries are those that a server for text alone makes.
            assert resolve(url, language_model_only=True, **cache).weights.missing_bytes == 0
        assert resolve(url, **cache).tower.missing_bytes
        await assert_sees_as(model, old[0])
        assert phases(model)["tower.download"] == "done"
        assert bool(resolve(url, **cache).tower.missing_bytes) != is_cached
        await model.update_weights(url)
        await assert_sees_as(model, old[0])


@pytest.mark.exhaustive
@on_a_loop
async def test_a_buckets_pickle_is_downloaded_once(old, folder, faults, patient, bucket):
    editing.to_pickle(folder)
    async with started(bucket.upload(folder), faults) as model:
        requests = len(bucket.proxy.weight_spans())
        await assert_sees_as(model, old[0])
        assert len(bucket.proxy.weight_spans()) == requests
        assert model.versions.resolved.snapshot.weights.missing_bytes  # The memory is free again.


@pytest.mark.exhaustive
@on_a_loop
async def test_the_hubs_cache_gets_the_towers_shard_later(
    old, folder, faults, patient, hub, resolve, monkeypatch
):
    give_tower_a_shard(folder)
    hub.publish(folder)
    async with started(NAME, faults) as model:
        assert not list(hub.cache.rglob("tower.safetensors"))
        with monkeypatch.context() as offline:
            offline.setenv("HF_HUB_OFFLINE", "1")
            assert "--download-only" in resolve(NAME).tower_error
        assert resolve(NAME).tower.missing_bytes  # as after a server that was stopped now
        await assert_sees_as(model, old[0])
    hub.requests.clear()
    assert resolve(NAME).tower.missing_bytes == 0 and not hub.requests


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", ["--download-only", "--warm-cache"])
def test_a_job_caches_the_tower(old, bucket, resolve, tmp_path, job):
    url, objects = bucket.upload(old[1]), tmp_path / "objects"
    flags = "--download-dir", objects, "--cache-dir", tmp_path / "cache", job
    assert (result := run_command("--model-path", url, *flags)).returncode == 0, result.stderr
    assert resolve(url, download_dir=str(objects)).tower.missing_bytes == 0

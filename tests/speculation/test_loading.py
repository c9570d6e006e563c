"""A draft is planned, prefetched, committed and verified with the model, or refused before."""

import json

import pytest
import torch

from launcher.checkpoint.prefetch import planned_ranges
from server.errors import LaunchError
from tests.support import engine
from tests.support.buffers import to_buffers, to_tensors
from tests.support.devices import TorchDevice
from tests.support.editing import edit_tensors, to_fp8, to_pickle
from tests.support.engine import run
from tests.support.int4 import Scheme, to_int4
from tests.support.models import copy_checkpoint, save_model, tiny_model
from tests.support.speculation import CONFIG, eager_core


@pytest.fixture
def draft(tiny_folder, tmp_path):
    return copy_checkpoint(tiny_folder, tmp_path / "draft")


def plan_with(folder, draft, **settings):
    return engine.plan_for(folder, speculative_draft_model_path=draft, **settings)


def edit_tokenizer(folder, change):
    content = json.loads((path := folder / "tokenizer.json").read_text())
    change(content["model"]["vocab"])
    path.write_text(json.dumps(content))


def test_the_drafts_bytes_are_prefetched_after_the_models(tiny_folder, draft):
    paths = [each.path for each in planned_ranges(plan_with(tiny_folder, draft))]
    half = len(paths) // 2
    assert paths == [
        str(f / "model.safetensors") for f in (tiny_folder, draft) for _ in range(half)
    ]


def test_other_tokens_are_refused(tiny_folder, draft):
    edit_tokenizer(draft, lambda vocab: vocab.update(a=vocab["b"], b=vocab["a"]))
    with pytest.raises(LaunchError, match=r"another vocabulary.*token 64 is 'b', not 'a'"):
        plan_with(tiny_folder, draft)


def test_another_size_is_refused(tiny_folder, tmp_path):
    draft = save_model(tiny_model(vocab_size=1000), tmp_path)
    with pytest.raises(LaunchError, match=r"another vocabulary.*1000 tokens, not 270"):
        plan_with(tiny_folder, draft)


@pytest.mark.parametrize("size", [258, 390])
def test_other_padding_and_another_spelling_of_the_tokenizer_will_do(tiny_folder, tmp_path, size):
    draft = save_model(tiny_model(vocab_size=size), tmp_path)
    edit_tokenizer(draft, len)
    loaded = engine.load(plan_with(tiny_folder, draft), **CONFIG)
    request = engine.request(0, [1, 269], max_new_tokens=40)
    core = eager_core(loaded)
    assert run(core, [request])[0][-1].token == engine.generate(loaded, request)[0][-1].token
    assert max(token for _, own in core.drafts for token in own) < 270


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"speculative_algorithm": "NEXTN"}, "Qwen3.5 or Qwen3-Next"),
        ({"speculative_algorithm": "NEXTN", "dry_run": True}, "Qwen3.5 or Qwen3-Next"),
        ({"speculative_draft_model_path": "/no/such/folder"}, "--speculative-draft-model-path: "),
    ],
)
def test_refusals(tiny_folder, settings, words):
    with pytest.raises(LaunchError, match=words):
        engine.plan_for(tiny_folder, **settings)


CONVERSIONS = {
    "pickle": to_pickle,
    "fp8": lambda folder: to_fp8(folder, "fp8", "tensor"),
    "int4": lambda folder: to_int4(folder, Scheme("awq", 32)),
}


@pytest.mark.parametrize(
    ("ours", "theirs"), [(None, "pickle"), ("pickle", "int4"), ("int4", "fp8"), ("fp8", None)]
)
def test_each_has_its_own_format(tiny_folder, draft, tmp_path, ours, theirs):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    for each, name in ((folder, ours), (draft, theirs)):
        CONVERSIONS.get(name, str)(each)
    core = eager_core(engine.load(plan_with(folder, draft), mapped=True, **CONFIG))
    run(core, [engine.request(0, range(9))])
    alone, (known, drafted) = engine.load(engine.plan_for(draft)), core.drafts[0]
    (outputs,) = engine.generate(alone, engine.request(0, known, max_new_tokens=len(drafted)))
    assert drafted == [each.token for each in outputs]


def test_dummy_weights(hybrid_folder, tiny_folder):
    for settings in ({"draft_model_idx": 0}, {"speculative_draft_model_path": tiny_folder}):
        plan = engine.plan_for(hybrid_folder, load_format="dummy", **settings)
        core = eager_core(engine.load(plan, **CONFIG))
        run(core, [engine.request(0, range(9))])
        assert core.drafts


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "model.layers.1.mlp.down_proj.weight",
        "lm_head.weight",
        "mtp.fc.weight",
        "mtp.layers.0.mlp.up_proj.weight",
    ],
)
def test_verify_names_a_nan_in_the_draft(hybrid_folder, tmp_path, name):
    with edit_tensors(damaged := copy_checkpoint(hybrid_folder, tmp_path / "a")) as tensors:
        tensors[name][3, -1] = torch.nan
    is_mtp = name.startswith("mtp.")
    plan = (
        engine.plan_for(damaged, draft_model_idx=0) if is_mtp else plan_with(hybrid_folder, damaged)
    )
    with pytest.raises(LaunchError, match=f"{name} in {damaged}.* not finite"):
        engine.load(plan, **CONFIG)


def test_identity_covers_the_draft(tiny_folder, draft, inference_mode):
    plan = plan_with(tiny_folder, draft)
    loaded = engine.allocate(plan, **CONFIG)
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    model = loaded.runner.draft.model
    model.embed = to_buffers(to_tensors(model.embed).clone())
    with pytest.raises(LaunchError, match=r"identity check failed for draft\.model\.embed"):
        loaded.check_storage()


def test_the_drafts_graphs_may_follow_ready(tiny_folder, draft, inference_mode):
    plan = plan_with(tiny_folder, draft)
    loaded = engine.allocate(plan, on=TorchDevice(graphs=True), draft_tokens=3)
    loaded.capture(defer=True)
    loaded.commit(plan, engine.ignore_progress)
    engine.verify(loaded)
    assert loaded.runner.draft.graphs.missing == [4, 2]
    while loaded.deferred:
        loaded.capture_next()
    assert not loaded.runner.draft.graphs.missing

"""Mixtures of experts through the load plan, against transformers."""

import subprocess
import sys

import pytest
import torch

from launcher.checkpoint.prefetch import planned_ranges
from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import resolve
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from server.errors import LaunchError
from server.platforms.cpu.fallback import FallbackDevice
from server.platforms.cpu.stream import AddressTable
from server.platforms.device import DeviceOptions
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.buffers import to_buffers, to_tensors
from tests.support.editing import edit_config, edit_tensors, shard, to_fp8, to_pickle
from tests.support.models import save_model, tiny_moe
from tests.support.reference import random_tokens, reference, scored

pytestmark = pytest.mark.usefixtures("inference_mode")
VARIANTS = {
    "qwen3": (
        "qwen3_moe",
        {"norm_topk_prob": True, "mlp_only_layers": [0], "num_hidden_layers": 3},
    ),
    "qwen3-every-other": ("qwen3_moe", {"decoder_sparse_step": 2, "tie_word_embeddings": True}),
    "qwen2": ("qwen2_moe", {}),
    "qwen2-all-chosen": ("qwen2_moe", {"num_experts": 3, "qkv_bias": False}),
}


def save(model, folder, fused=False):
    save_model(model, folder, save_original_format=not fused)
    with edit_tensors(folder) as tensors:
        assert any(name.endswith("gate_up_proj") for name in tensors) == fused
    return folder


def assert_matches(loaded, model, tolerance=1e-3):
    tokens, ours = scored(loaded, random_tokens(40), 4)
    torch.testing.assert_close(ours, reference(model, tokens), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def model():
    return tiny_moe("qwen2_moe")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_copied_and_mapped(variant, fused, tmp_path):
    family, overrides = VARIANTS[variant]
    model = tiny_moe(family, **overrides)
    shard(save(model, tmp_path, fused), 3)  # so that a layer's experts lie in several files
    plan = engine.plan_for(tmp_path)
    assert sum(stop - start for _, start, stop in planned_ranges(plan)) == plan.weight_bytes(0)
    for mapped in (False, True):
        loaded = engine.load(plan, mapped=mapped)
        assert ("layers.1.experts.down" in loaded.mapped.blocks) == mapped
        assert loaded.runner.graphs.captured
        assert_matches(loaded, model)


def test_torchs_operators_over_mapped_experts(model, tmp_path):
    unbuilt = FallbackDevice(DeviceOptions("native"))
    plan = engine.plan_for(save(model, tmp_path))
    assert_matches(engine.load(plan, on=unbuilt, mapped=True), model)


@pytest.mark.parametrize("format", ["pt", "npcache", "fastsafetensors"])
def test_fused_experts_in_other_formats(model, tmp_path, format):
    folder = save(model, tmp_path / "model", fused=True)
    if format != "fastsafetensors":
        to_pickle(folder)
    plan = engine.plan_for(folder, load_format=format, cache_dir=str(tmp_path / "cache"))
    assert_matches(engine.load(plan), model)


def test_a_shared_expert_and_a_window_through_cudas_graphs(tmp_path):
    model = tiny_moe("qwen2_moe", use_sliding_window=True, sliding_window=9)
    plan = engine.plan_for(save(model, tmp_path, fused=True))
    with Simulator():
        tokens, ours = scored(engine.load(plan, **CUDA, cuda_graph_max_bs=1), random_tokens(20), 3)
    torch.testing.assert_close(ours, reference(model, tokens), atol=1e-3, rtol=0)


def test_a_dry_run_names_the_experts_and_the_windows(tmp_path):
    save(tiny_moe("qwen2_moe", use_sliding_window=True, sliding_window=9), tmp_path)
    report = dry_run_report(resolve(checkpoint_options(Settings(model_path=str(tmp_path)))))
    assert "3 of 7 for each token" in report
    assert "9 tokens, in 1 of the layers" in report


def test_dummy_weights(model, tmp_path):
    logprobs = engine.logprobs(save(model, tmp_path), [1, 2, 3], load_format="dummy")
    assert logprobs.isfinite().all()


@pytest.mark.parametrize("fused", [False, True])
def test_an_update_may_store_its_experts_the_other_way(model, tmp_path, fused):
    loaded = engine.load(engine.plan_for(save(model, tmp_path / "old", fused)), mapped=True)
    new = tiny_moe("qwen2_moe", seed=1)
    loaded.commit(engine.plan_for(save(new, tmp_path / "new", not fused)), engine.ignore_progress)
    engine.verify(loaded)
    assert_matches(loaded, new)


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_fp8_whether_apart_or_fused(tmp_path, strategy):
    model = tiny_moe("qwen3_moe", moe_intermediate_size=32)
    restored = to_fp8(save(model, tmp_path / "fp8"), "fp8", strategy, (16, 16))
    with edit_tensors(save(model, tmp_path / "plain")) as tensors:
        tensors.update(restored)
    expected = engine.logprobs(tmp_path / "plain", range(20))
    apart = engine.logprobs(tmp_path / "fp8", range(20), mapped=True)
    torch.testing.assert_close(apart, expected, atol=1e-3, rtol=0)
    if strategy == "tensor":  # a gate and its up have no scale in common
        return
    scale = "_scale_inv" if strategy == "block" else "_scale"
    with edit_tensors(tmp_path / "fp8") as tensors:
        for prefix in (f"model.layers.{layer}.mlp.experts." for layer in range(2)):
            for names, end in ((n, e) for n in (["gate", "up"], ["down"]) for e in ("", scale)):
                parts = [
                    tensors.pop(f"{prefix}{i}.{n}_proj.weight{end}")
                    for i in range(7)
                    for n in names
                ]
                tensors[f"{prefix}{'_'.join(names)}_proj{end}"] = torch.cat(parts).unflatten(
                    0, (7, -1)
                )
    assert torch.equal(engine.logprobs(tmp_path / "fp8", range(20)), apart)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    "name",
    [
        *(f"experts.{i}.up_proj" for i in range(4)),
        "experts.6.down_proj",
        "gate",
        "shared_expert_gate",
    ],
)
def test_verification_names_a_bad_value_that_the_canary_may_not_reach(model, tmp_path, name, value):
    """The canary's one token chooses three experts, so it misses one of any four."""
    with edit_tensors(save(model, tmp_path)) as tensors:
        tensors[f"model.layers.1.mlp.{name}.weight"][-1, 5] = value
    with pytest.raises(LaunchError, match=rf"layers\.1\.mlp\.{name}\.weight .* not finite"):
        engine.load(engine.plan_for(tmp_path), mapped=True)


def test_identity_covers_each_address_in_a_table_of_experts(model, tmp_path):
    plan = engine.plan_for(save(model, tmp_path))
    loaded = engine.allocate(plan, mapped=True)
    experts = loaded.runner.model.layers[1].mlp.experts
    real, stray = experts.down.tensors, to_buffers(to_tensors(experts.down.tensors[-1]).clone())
    experts.down = AddressTable([*real[:-1], stray])
    experts.down.tensors = real
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    with pytest.raises(LaunchError, match=f"uses the address {stray.data_ptr():#x}"):
        loaded.check_storage()


def test_answers_have_the_same_bits_in_any_batch_and_chunks(model, tmp_path):
    loaded = engine.load(engine.plan_for(save(model, tmp_path), dtype="bfloat16"))
    requests = [engine.request(i, range(i, i + n)) for i, n in enumerate([1, 70, 9, 33])]
    together = engine.generate(loaded, *requests, chunked_prefill_size=16)
    for request, outputs in zip(requests, together, strict=True):
        (alone,) = engine.generate(loaded, request)
        assert [(o.token, o.logprobs) for o in outputs] == [(o.token, o.logprobs) for o in alone]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 8}, "8 experts, but has only 7"),
        ({"num_experts": 10**9}, "1024"),
        ({"num_experts": 6}, r"has the shape \[7, 64\]"),
        ({"moe_intermediate_size": 8}, r"gate_up_proj .* calls for \[7, 16, 64\]"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(model, tmp_path, changes, message):
    edit_config(save(model, tmp_path, fused=True), **changes)
    with pytest.raises(LaunchError, match=message):
        engine.plan_for(tmp_path)


def test_no_family_imports_another_or_torch():
    script = (
        "import sys; from server.models.family import find_family\n"
        "def seen(): print(*sorted(m.split('.')[-1] for m in sys.modules "
        "if m.endswith(('qwen2', 'qwen3', '_moe', 'experts', 'torch'))))\n"
        "find_family('qwen2'); seen(); find_family('qwen3_moe'); seen()"
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["qwen2", "_qwen_moe experts qwen2 qwen3_moe"]

"""Qwen3.5 and Qwen3-Next through the load plan, against transformers."""

import json
import subprocess
import sys
from array import array

import pytest
import torch
from msgspec.structs import replace

from launcher.checkpoint.prefetch import planned_ranges
from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import resolve
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from server.errors import LaunchError
from server.platforms.cpu.fallback import FallbackDevice
from server.platforms.cpu.library import usable_instruction_sets
from server.platforms.device import DeviceOptions
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.devices import device_with
from tests.support.editing import edit_config, edit_tensors, to_fp8, to_pickle
from tests.support.int4 import Scheme, quantized
from tests.support.models import (
    copy_checkpoint,
    reference_logprobs,
    save_model,
    save_multimodal,
    tiny_hybrid,
)
from tests.support.process import ServerProcess
from tests.support.reference import random_tokens, reference, scored
from tests.support.serving import assert_server_matches
from tests.support.several_models import models_flags

pytestmark = pytest.mark.usefixtures("inference_mode")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "qwen3.5": ("qwen3_5_text", {"tie_word_embeddings": True, "linear_num_value_heads": 2}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
    "qwen3-next": ("qwen3_next", {"mlp_only_layers": [1], "partial_rotary_factor": 0.5}),
}


@pytest.fixture(scope="module")
def model():
    return tiny_hybrid()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_model(model, tmp_path_factory.mktemp("hybrid"))


def assert_matches(loaded, model, tolerance=1e-3, length=40):
    tokens, ours = scored(loaded, random_tokens(length), 4)
    torch.testing.assert_close(ours, reference(model, tokens), atol=tolerance, rtol=0)


def generate_all(loaded, rounds, **options):
    """Run each round's prompts together. Return each request with its outputs, and the stats."""
    scheduler, results = engine.scheduler_for(loaded, **options), []
    for prompts in rounds:
        requests = [engine.request(i, p, max_new_tokens=20) for i, p in enumerate(prompts)]
        outputs = engine.generate(loaded, *requests, scheduler=scheduler)
        results += zip(requests, outputs, strict=True)
    return results, scheduler.stats()


def assert_replies_match(results, model):
    for request, outputs in results:
        tokens = request.prompt + [output.token for output in outputs]
        expected = reference_logprobs(model, tokens)[len(request.prompt) - 1 : -1].amax(1)
        ours = torch.tensor([output.logprobs.logprob for output in outputs])
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_across_chunks_preemption_and_prefix_hits(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    model, text = tiny_hybrid(family, **overrides), random_tokens(200)
    plan = engine.plan_for(save_model(model, tmp_path))
    loaded = engine.load(plan, mapped=True, max_total_tokens=160)
    assert loaded.runner.graphs.captured
    rounds = [[text[100:145], text[150:180], text[:1], text[180:]], [text[:60]], [text[:99]]]
    results, stats = generate_all(loaded, rounds, chunked_prefill_size=23)
    assert stats.preemptions and results[-1][1][0].cached_tokens == 48
    assert_replies_match(results, model)


@pytest.mark.parametrize("variant", ["qwen3.5", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_the_same_through_cudas_graphs(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    model, text = tiny_hybrid(family, **overrides), random_tokens(60)
    plan = engine.plan_for(save_model(model, tmp_path))
    with Simulator():
        loaded = engine.load(plan, **CUDA | {"cuda_graph_max_bs": 4, "max_total_tokens": 96})
        rounds = [[text[:25], text[30:], text[:1]], [text[:30]], [text[:40]]]
        results, stats = generate_all(loaded, rounds, chunked_prefill_size=23)
    assert stats.preemptions and results[-1][1][0].cached_tokens == 16
    assert_replies_match(results, model)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Use value heads wider than the widest tile, and weights that are exact in bfloat16."""
    model = tiny_hybrid("qwen3_next", linear_value_head_dim=83, num_experts_per_tok=7)
    model.bfloat16().float()
    return model, save_model(model, tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", [*usable_instruction_sets(), "torch_native", "unbuilt"])
def test_every_set_of_kernels_computes_the_same(wide, dtype, kernels):
    loaded = engine.load(engine.plan_for(wide[1], dtype=dtype), on=device_with(kernels))
    assert_matches(loaded, wide[0], {"float32": 1e-3, "bfloat16": 0.3}[dtype])


def test_torchs_operators_take_and_resume_from_snapshots(model, folder):
    unbuilt, text = FallbackDevice(DeviceOptions("native")), random_tokens(50)
    loaded = engine.load(engine.plan_for(folder), on=unbuilt)
    results, _ = generate_all(loaded, [[text[:30], text[40:]], [text]], chunked_prefill_size=23)
    assert results[-1][1][0].cached_tokens == 16
    assert_replies_match(results, model)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_multimodal_checkpoint_serves_its_text_model(family, tmp_path):
    model = tiny_hybrid(family, eos_token_id=200)
    (save_multimodal(model, tmp_path) / "generation_config.json").unlink()
    checkpoint = resolve(checkpoint_options(Settings(model_path=str(tmp_path))))
    plan, report = checkpoint.weights.plan, dry_run_report(checkpoint)
    assert sum(stop - start for _, start, stop in planned_ranges(plan)) == plan.weight_bytes(0)
    assert "vision tower" in report and "recurrent state" in report
    assert 200 in checkpoint.load_tokenizer().end_token_ids
    assert_matches(engine.load(plan, mapped=True), model)


@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}], ids=str
)
def test_an_override_reaches_the_text_model(model, overrides, tmp_path):
    plan = engine.plan_for(save_multimodal(model, tmp_path), json_model_override_args=overrides)
    rope = YARN | {"rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    assert_matches(engine.load(plan), tiny_hybrid(rope_parameters=rope))


def test_a_multimodal_checkpoint_embeds(model, tmp_path):
    plan = engine.plan_for(save_multimodal(model, tmp_path), is_embedding=True)
    request = replace(engine.request(0, random_tokens(40), max_new_tokens=0), pooling="last")
    ((output,),) = engine.generate(engine.load(plan), request, chunked_prefill_size=23)
    expected = model.model(torch.tensor([request.prompt])).last_hidden_state[0, -1]
    ours = torch.tensor(array("f", output.pooled))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_absent_keys_have_transformers_defaults(tmp_path):
    model = tiny_hybrid(layer_types=None)
    absent = ["layer_types", "rope_parameters", "partial_rotary_factor", "linear_conv_kernel_dim"]
    config = json.loads((save_model(model, tmp_path) / "config.json").read_text())
    edit_config(tmp_path, [key for key in absent if key in config])
    assert_matches(engine.load(engine.plan_for(tmp_path)), model)


def test_an_update_from_a_pickle(folder, tmp_path):
    loaded, new = engine.load(engine.plan_for(folder), mapped=True), tiny_hybrid(seed=1)
    to_pickle(save_model(new, tmp_path))
    loaded.commit(engine.plan_for(tmp_path), engine.ignore_progress)
    engine.verify(loaded)
    assert_matches(loaded, new)


@pytest.mark.slow
def test_a_model_that_inherits_the_slots_finds_no_snapshot_in_them(model, folder, tmp_path):
    models = {"a": model, "b": tiny_hybrid(seed=1)}
    folders = {"a": folder, "b": save_model(models["b"], tmp_path)}
    with ServerProcess(*models_flags(folders, 1)) as server:
        server.wait_ready()
        for name, cached in zip("aabba", (0, 16, 0, 16, 0), strict=True):
            prompt, sampling = random_tokens(30), {"temperature": 0, "max_new_tokens": 1}
            body = {"model": name, "input_ids": prompt, "sampling_params": sampling}
            reply = server.http.post("/generate", json=body | {"return_logprob": True}).json()
            expected = reference_logprobs(models[name], prompt)[-1].max().item()
            meta = reply["meta_info"]
            assert meta["cached_tokens"] == cached
            assert meta["output_token_logprobs"][0][0] == pytest.approx(expected, 1e-3)


def test_dummy_weights(folder):
    assert engine.logprobs(folder, [1, 2, 3], load_format="dummy").isfinite().all()


def test_fp8(model, tmp_path):
    restored = to_fp8(save_model(model, tmp_path / "fp8"), "fp8", "block", (16, 16))
    assert any("linear_attn" in name for name in restored)
    with edit_tensors(save_model(model, tmp_path / "plain")) as tensors:
        tensors.update(restored)
    ours, expected = (engine.logprobs(tmp_path / name, range(20)) for name in ("fp8", "plain"))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        *((layout, 1) for layout in ("awq", "gptq", "w4a16")),
        pytest.param("gptq", 2, marks=pytest.mark.slow),
        *(pytest.param(layout, 2, marks=pytest.mark.exhaustive) for layout in ("awq", "w4a16")),
    ],
)
def test_4_bit_projections(tmp_path, layout, ranks):
    model = tiny_hybrid(linear_key_head_dim=16, linear_value_head_dim=16, intermediate_size=128)
    suffixes = "proj.weight", "proj_qkv.weight", "proj_z.weight"
    model = quantized(model, tmp_path, Scheme(layout), suffixes=suffixes)
    if ranks == 1:
        assert_matches(engine.load(engine.plan_for(tmp_path), require_quantization=True), model)
    else:
        with ServerProcess(tmp_path, "--tp-size", ranks) as server:
            assert_server_matches(
                server.wait_ready(), lambda tokens: reference_logprobs(model, tokens)
            )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "name",
    [
        *(f"3.linear_attn.{name}" for name in ("A_log", "dt_bias", "conv1d.weight", "norm.weight")),
        *(f"3.linear_attn.in_proj_{name}.weight" for name in ("qkv", "z", "b", "a")),
        "2.self_attn.q_proj.weight",
    ],
)
def test_verification_names_a_bad_value_that_a_gate_could_hide(folder, tmp_path, name, value):
    with edit_tensors(copy := copy_checkpoint(folder, tmp_path / "copy")) as tensors:
        (key,) = (key for key in tensors if key.endswith(f"layers.{name}"))
        tensors[key].view(-1)[-1 if "q_proj" in name else 0] = value  # a gate; the oldest tap
    with pytest.raises(LaunchError, match=rf"layers\.{name} .* not finite"):
        engine.load(engine.plan_for(copy), mapped=True)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"linear_num_value_heads": 3}, {}, "linear_num_key_heads does not divide"),
        ({"linear_num_value_heads": 6}, {}, r"in_proj_qkv.* has the shape"),
        ({"linear_key_head_dim": 10**6}, {}, "linear_key_head_dim"),
        ({"layer_types": ["linear_attention"] * 4}, {}, "no full_attention"),
        ({"layer_types": ["full_attention"]}, {}, "4 layers, but 1 layer_types"),
        ({"layer_types": ["mamba"] * 4}, {}, "layer_types"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, {}, "rotates 3 of a head's 16"),
        ({}, {"tp_size": 4}, "2 delta-net key heads.* one of 1, 2"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(folder, tmp_path, changes, settings, message):
    edit_config(copy := copy_checkpoint(folder, tmp_path / "copy"), **changes)
    with pytest.raises(LaunchError, match=message):
        engine.plan_for(copy, **settings)


def test_no_family_imports_another_or_torch():
    script = (
        "import sys, launcher.checkpoint.resolve; from server.models.family import find_family\n"
        "def seen(): print(*sorted(m.split('.')[-1] for m in sys.modules "
        "if m.endswith(('_5', '_next', '_moe', 'hybrid', 'delta_net', 'experts', 'torch'))))\n"
        "find_family('qwen3'); seen(); find_family('qwen3_5'); seen()"
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["", "_qwen_hybrid delta_net qwen3_5"]

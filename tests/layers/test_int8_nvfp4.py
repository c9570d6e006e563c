"""INT8 and NVFP4 checkpoints from compressed-tensors, against transformers on the same weights."""

import pytest
import torch

from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import resolve
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from launcher.worker.verification.scan import scan
from server.errors import LaunchError
from server.platforms.cpu.fallback import FallbackDevice
from server.platforms.device import DeviceOptions
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.buffers import WithTensors
from tests.support.editing import edit_config, edit_tensors, shard
from tests.support.library_formats import library_quantized
from tests.support.models import reference_logprobs, tiny_hybrid, tiny_model, tiny_moe
from tests.support.process import ServerProcess
from tests.support.reference import assert_loaded_matches
from tests.support.serving import assert_server_matches

pytestmark = pytest.mark.usefixtures("inference_mode")
NOTES = {"W8A8": "INT8: {} matrices stay 8-bit", "NVFP4": "NVFP4: {} matrices stay 4-bit"}
each_format = pytest.mark.parametrize("preset", NOTES)
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


def dense(seed=0, width=208):
    """Build a model in which the boundary between two ranks lies inside one of NVFP4's groups."""
    return tiny_model("qwen2", seed, intermediate_size=width)


def sparse(seed=0):
    sizes = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32}
    return tiny_moe("qwen2_moe", seed, **sizes)


def hybrid(seed=0):
    return tiny_hybrid(seed=seed, linear_key_head_dim=16, linear_value_head_dim=16, head_dim=16)


@each_format
@pytest.mark.parametrize(("build", "count"), [(dense, 8), (sparse, 12), (hybrid, 16)])
def test_logprobs_mapped_copied_and_dequantized(tmp_path, preset, build, count):
    model = library_quantized(build(), tmp_path, preset)
    shard(tmp_path, 3)  # so that a matrix's tensors lie in several files
    plan = engine.plan_for(tmp_path)
    for options, kept in [({"mapped": True}, count), ({}, count), ({"dequantize": True}, 0)]:
        loaded = engine.load(plan, **options)
        note = f"{NOTES[preset].format(kept)}, {count - kept} are dequantized"
        assert loaded.allocation.notes[0].startswith(note)
        assert_loaded_matches(loaded, model)


@each_format
def test_they_stay_quantized_with_torch_and_on_a_gpu(tmp_path, preset):
    model, plan = library_quantized(sparse(), tmp_path, preset), engine.plan_for(tmp_path)
    loaded = engine.load(plan, on=FallbackDevice(DeviceOptions("native")))
    assert loaded.allocation.notes[0].startswith(NOTES[preset].format(12))
    assert_loaded_matches(loaded, model)
    with Simulator():
        loaded = engine.load(plan, **CUDA, cuda_graph_max_bs=1)
        assert loaded.allocation.notes[0].startswith(NOTES[preset].format(12))
        assert_loaded_matches(loaded, model, 20)


@each_format
@pytest.mark.parametrize("dequantize", [False, True])
def test_ranks_hold_the_parts_of_each_matrix(tmp_path, preset, dequantize):
    model = library_quantized(dense(), tmp_path, preset)
    plan, x, terms = engine.plan_for(tmp_path, tp_size=2), torch.randn(3, 64), []
    for rank in range(2):
        device = engine.open_device("cpu", DeviceOptions("native", dequantize=dequantize))
        device.group.rank = rank  # of a group of one, so that nothing is summed
        loaded = engine.allocate(plan, on=device, mapped=True)
        loaded.commit(plan, engine.ignore_progress)
        assert loaded.allocation.notes[0].startswith(NOTES[preset].format(0 if dequantize else 8))
        terms.append(WithTensors(loaded.runner.model.layers[1].mlp)(x))
    torch.testing.assert_close(sum(terms), model.model.layers[1].mlp(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("build", "preset", "mode"),
    [
        (sparse, "NVFP4", "stream"),
        pytest.param(hybrid, "NVFP4", "overlap", marks=pytest.mark.exhaustive),
        pytest.param(sparse, "W8A8", "serial", marks=pytest.mark.exhaustive),
        pytest.param(hybrid, "W8A8", "stream", marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_through_an_update(tmp_path, build, preset, mode):
    old, new = (library_quantized(build(seed), tmp_path / str(seed), preset) for seed in (0, 1))
    flags = ("--tp-size", 2, "--startup-weight-load-mode", mode, "--admin-api-key", "key")
    with ServerProcess(tmp_path / "0", *flags, "--chunked-prefill-size", 16) as server:
        assert_server_matches(server.wait_ready(), lambda tokens: reference_logprobs(old, tokens))
        assert "-bit, 0 are dequantized" in server.log
        server.http.post(
            "/update_weights_from_disk",
            json={"model_path": str(tmp_path / "1")},
            headers={"Authorization": "Bearer key"},
        ).raise_for_status()
        assert_server_matches(server, lambda tokens: reference_logprobs(new, tokens))


def test_modelopts_names_and_its_global_scale_which_multiplies(tmp_path):
    """`check_quantizers.py` has the files that ModelOpt itself exports."""
    model = library_quantized(dense(), tmp_path, "NVFP4")
    with edit_tensors(tmp_path) as tensors:
        for module in [name[:-14] for name in tensors if name.endswith(".weight_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.input_scale"] = tensors.pop(f"{module}.input_global_scale")[0]
            divisor = tensors.pop(f"{module}.weight_global_scale")
            tensors[f"{module}.weight_scale_2"] = 1 / divisor[0]
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    settings = Settings(model_path=str(tmp_path), quantization="modelopt_fp4")
    assert "modelopt, NVFP4" in dry_run_report(resolve(checkpoint_options(settings)))
    for options in ({"mapped": True, "require_quantization": True}, {"dequantize": True}):
        assert_loaded_matches(engine.load(engine.plan_for(tmp_path), **options), model)


@pytest.mark.parametrize(
    ("preset", "name", "values"),
    [
        ("W8A8", "weight_scale", [torch.inf]),
        ("NVFP4", "weight_scale", [torch.nan]),
        ("NVFP4", "weight_global_scale", [0, torch.inf]),
    ],
)
def test_a_load_and_an_update_name_a_scale_that_is_not_valid(tmp_path, preset, name, values):
    library_quantized(sparse(), tmp_path, preset)
    message = rf"{EXPERT}\.{name} .* not finite"
    for value in values:
        with edit_tensors(tmp_path) as tensors:
            tensors[f"{EXPERT}.{name}"].view(-1)[-1] = value
        plan = engine.plan_for(tmp_path)
        with pytest.raises(LaunchError, match=message):
            engine.load(plan, mapped=True)
        with pytest.raises(LaunchError, match=rf"{EXPERT}\.weight.* not finite"):
            engine.load(plan, dequantize=True)
        layout = engine.allocate(plan).layout_of_update(plan)
        with pytest.raises(LaunchError, match=message):
            scan(plan, layout, engine.cpu().ops, 1, engine.ignore_progress)


@pytest.mark.parametrize(
    ("preset", "name", "message"),
    [
        ("W8A8", "weight_scale", "is INT8, but it has no weight_scale"),
        ("NVFP4", "weight_global_scale", "lack .*up_proj.weight_global_scale"),
    ],
)
def test_a_missing_scale_is_named(tmp_path, preset, name, message):
    library_quantized(dense(), tmp_path, preset)
    assert preset.replace("W8A8", "INT8, per-channel") in dry_run_report(
        resolve(checkpoint_options(Settings(model_path=str(tmp_path))))
    )
    with edit_tensors(tmp_path) as tensors:
        del tensors[f"model.layers.0.mlp.up_proj.{name}"]
    with pytest.raises(LaunchError, match=message):
        engine.plan_for(tmp_path)

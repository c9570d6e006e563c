"""4-bit checkpoints through the load plan, against transformers on the dequantized weights."""

import shutil

import pytest
import torch

from launcher.checkpoint import group_indices
from launcher.checkpoint.group_indices import assumed_in_order
from launcher.checkpoint.prefetch import planned_ranges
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
from tests.support.buffers import WithTensors, to_tensors
from tests.support.editing import edit_config, edit_tensors, shard, to_pickle
from tests.support.int4 import Scheme, quantized, to_int4
from tests.support.library_int4 import save_w4a16
from tests.support.models import reference_logprobs, save_model, tiny_model, tiny_moe
from tests.support.packed import SCHEMES
from tests.support.process import ServerProcess
from tests.support.reference import assert_loaded_matches
from tests.support.serving import assert_server_matches

pytestmark = pytest.mark.usefixtures("inference_mode")
AWQ, ACT_ORDER = SCHEMES["awq"], SCHEMES["gptq-act-order"]
DOWN = "model.layers.1.mlp.down_proj"


def dense(seed=0):
    """Build a model whose MLP has a short last group, and a rank boundary inside a group."""
    return tiny_model("qwen2", seed, intermediate_size=208)


def sparse(seed=0):
    sizes = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32}
    return tiny_moe("qwen2_moe", seed, **sizes)


@pytest.mark.parametrize("kind", SCHEMES)
def test_logprobs_mapped_copied_and_dequantized(kind, tmp_path):
    model = quantized(dense(), tmp_path, SCHEMES[kind])
    shard(tmp_path, 3)  # so that a matrix's tensors lie in several files
    plan = engine.plan_for(tmp_path)
    mapped = engine.load(plan, mapped=True, require_quantization=True)
    assert mapped.allocation.notes[0].startswith("INT4: 8 matrices stay 4-bit, 0 are")
    assert all(
        name.endswith("qkv.bias") for name in mapped.storage.blocks.keys() - mapped.mapped.blocks
    )
    held = sum(
        block.nbytes for blocks in to_tensors(mapped.storage.blocks).values() for block in blocks
    )
    checked = sum(stop - start for start, stop in (i.byte_span for i in assumed_in_order(plan)))
    assert held + checked == sum(stop - start for _, start, stop in planned_ranges(plan))
    assert held == pytest.approx(plan.weight_bytes(0), 0.05)  # less zeros and indices
    widened = engine.load(plan, dequantize=True)
    assert widened.allocation.notes[0].startswith("INT4: 0 matrices stay 4-bit, 8 are")
    for loaded in (mapped, engine.load(plan), widened):
        assert loaded.runner.graphs.captured
        assert_loaded_matches(loaded, model)


@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}),
    ],
    ids=["symmetric", "zero-points", "by-channel"],
)
def test_what_compressed_tensors_writes(tiny_folder, tmp_path, preset, weights):
    with torch.inference_mode(False):
        model = save_w4a16(tiny_folder, tmp_path, preset, **weights)
    loaded = engine.load(engine.plan_for(tmp_path), mapped=True, require_quantization=True)
    assert_loaded_matches(loaded, model)


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "w4a16-zeros"])
def test_experts_stay_4_bit_on_each_device(kind, tmp_path):
    model = quantized(sparse(), tmp_path, SCHEMES[kind])
    plan = engine.plan_for(tmp_path)
    unbuilt = FallbackDevice(DeviceOptions("native"))
    for options in ({"mapped": True}, {}, {"on": unbuilt, "mapped": True}):
        loaded = engine.load(plan, **options)
        assert loaded.allocation.notes[0].startswith("INT4: 12 matrices stay 4-bit, 0 are")
        assert_loaded_matches(loaded, model)
    with Simulator():
        assert_loaded_matches(engine.load(plan, **CUDA, cuda_graph_max_bs=1), model, 20)


@pytest.mark.parametrize(
    "options", [{"attention_backend": "torch_native"}, {"offload_bytes": 1 << 30}], ids=str
)
def test_cuda_without_triton_or_with_offloading(tmp_path, options, simulator):
    model = quantized(dense(), tmp_path, ACT_ORDER)
    options = CUDA | options | {"cuda_graph_max_bs": 1, "require_quantization": True}
    assert_loaded_matches(engine.load(engine.plan_for(tmp_path), **options), model, 20)


def test_answers_have_the_same_bits_in_any_batch_and_chunks(tmp_path):
    quantized(tiny_model(intermediate_size=640), tmp_path, AWQ)
    loaded = engine.load(engine.plan_for(tmp_path, dtype="bfloat16"), max_running_requests=16)
    requests = [engine.request(i, range(i, i + n)) for i, n in enumerate([1, 70, 9, 33])]
    together = engine.generate(loaded, *requests, chunked_prefill_size=16)
    for request, outputs in zip(requests, together, strict=True):
        (alone,) = engine.generate(loaded, request)
        assert [(o.token, o.logprobs) for o in outputs] == [(o.token, o.logprobs) for o in alone]


def test_a_quantized_head_a_fused_matrix_partly_so_and_autogptqs_biases(tmp_path):
    suffixes = ("lm_head.weight", "q_proj.weight", "down_proj.weight")
    model = quantized(tiny_model(vocab_size=272), tmp_path, SCHEMES["gptq"], suffixes=suffixes)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{DOWN}.bias"] = torch.zeros(64)
    to_pickle(tmp_path)
    loaded = engine.load(engine.plan_for(tmp_path), mapped=True)
    assert loaded.allocation.notes[0].startswith("INT4: 3 matrices stay 4-bit, 2 are")
    assert_loaded_matches(loaded, model)


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "w4a16-zeros"])
@pytest.mark.parametrize("width", [208, 200], ids=["kept", "cut-inside-a-word"])
def test_ranks_hold_the_parts_of_each_matrix(tmp_path, kind, width):
    model = quantized(tiny_model(intermediate_size=width), tmp_path, SCHEMES[kind])
    plan, x, terms = engine.plan_for(tmp_path, tp_size=2), torch.randn(3, 64), []
    for rank in range(2):
        device = engine.cpu()
        device.group.rank = rank  # of a group of one, so that nothing is summed
        loaded = engine.allocate(plan, on=device, mapped=True)
        loaded.commit(plan, engine.ignore_progress)
        assert f"{8 if width == 208 else 4} matrices stay" in loaded.allocation.notes[0]
        terms.append(WithTensors(loaded.runner.model.layers[1].mlp)(x))
    torch.testing.assert_close(sum(terms), model.model.layers[1].mlp(x), atol=1e-4, rtol=0)


def test_an_update_is_in_place_unless_it_is_packed_another_way(tmp_path):
    quantized(dense(), tmp_path / "old", ACT_ORDER)
    loaded = engine.load(engine.plan_for(tmp_path / "old"), mapped=True)
    new = quantized(dense(1), tmp_path / "new", ACT_ORDER)
    loaded.commit(engine.plan_for(tmp_path / "new"), engine.ignore_progress)
    engine.verify(loaded)
    assert_loaded_matches(loaded, new)
    quantized(dense(), tmp_path / "v2", ACT_ORDER._replace(v2=True))  # of the very same shapes
    with pytest.raises(LaunchError, match="quantized differently"):
        loaded.layout_of_update(engine.plan_for(tmp_path / "v2"))


@pytest.mark.parametrize(
    ("build", "scheme", "mode"),
    [
        (sparse, AWQ, "stream"),
        pytest.param(dense, ACT_ORDER, "overlap", marks=pytest.mark.exhaustive),
        pytest.param(dense, SCHEMES["w4a16"], "serial", marks=pytest.mark.exhaustive),
    ],
    ids=["awq", "gptq", "w4a16"],
)
def test_two_ranks_through_an_update_and_a_sleep(tmp_path, build, scheme, mode):
    old, new = (quantized(build(seed), tmp_path / str(seed), scheme) for seed in (0, 1))
    flags = ("--tp-size", 2, "--startup-weight-load-mode", mode, "--admin-api-key", "key")
    with ServerProcess(tmp_path / "0", *flags, "--chunked-prefill-size", 16) as server:

        def admin(path, **body):
            headers = {"Authorization": "Bearer key"}
            server.http.post(path, json=body, headers=headers).raise_for_status()

        assert_server_matches(server.wait_ready(), lambda tokens: reference_logprobs(old, tokens))
        assert "4-bit, 0 are dequantized" in server.log
        admin("/update_weights_from_disk", model_path=str(tmp_path / "1"))
        admin("/release_memory_occupation")
        admin("/resume_memory_occupation")
        assert_server_matches(server, lambda tokens: reference_logprobs(new, tokens))


@pytest.mark.parametrize(
    ("build", "name"),
    [(dense, DOWN), *((sparse, f"model.layers.1.mlp.experts.{i}.up_proj") for i in range(4))],
)
def test_verification_names_a_scale_that_is_not_finite(tmp_path, build, name):
    to_int4(save_model(build(), tmp_path), AWQ)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{name}.scales"][1, 5] = torch.inf
    with pytest.raises(LaunchError, match=rf"{name}\.scales .* not finite"):
        engine.load(engine.plan_for(tmp_path), mapped=True)


@pytest.mark.parametrize("index", [-1, 7])
def test_verification_names_a_group_that_does_not_exist(tmp_path, index):
    to_int4(save_model(dense(), tmp_path), ACT_ORDER)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{DOWN}.g_idx"][100] = index
    with pytest.raises(LaunchError, match=rf"{DOWN}\.g_idx .* group"):
        engine.load(engine.plan_for(tmp_path), mapped=True)


@pytest.mark.parametrize("kind", ["gptq-act-order", "w4a16-act-order"])
def test_act_order_that_the_config_does_not_mention_is_applied(tmp_path, kind):
    model = quantized(dense(), tmp_path, SCHEMES[kind])
    edit_config(tmp_path, quantization_config=SCHEMES[kind]._replace(act_order=False).config())
    assert_loaded_matches(engine.load(engine.plan_for(tmp_path), mapped=True), model)
    report = dry_run_report(resolve(checkpoint_options(Settings(model_path=str(tmp_path)))))
    assert "act-order" in report
    assert "in order" not in report


def test_indices_in_order_and_placeholders_stay_out_of_the_kernels(tmp_path):
    model = quantized(dense(), tmp_path, Scheme("gptq"))
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{DOWN}.g_idx"].zero_()
        tensors["model.layers.0.mlp.up_proj.g_idx"] = torch.full((64,), -1)
    loaded = engine.load(engine.plan_for(tmp_path), mapped=True)
    assert not any(name.endswith(".indices") for name in loaded.storage.blocks)
    assert_loaded_matches(loaded, model)
    report = dry_run_report(resolve(checkpoint_options(Settings(model_path=str(tmp_path)))))
    assert "14 of 14 were read and found in order" in report


def test_shuffled_indices_that_the_sample_missed_fail_a_load_and_an_update(tmp_path, monkeypatch):
    monkeypatch.setattr(group_indices, "_LOCAL_SAMPLE", 1)
    to_int4(save_model(dense(), tmp_path), Scheme("gptq"))
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{DOWN}.g_idx"][[70, 100]] = tensors[f"{DOWN}.g_idx"][[100, 70]]
    plan, message = engine.plan_for(tmp_path), rf"{DOWN}\.g_idx .* not in order.*desc_act"
    for options in ({"mapped": True}, {}, {"dequantize": True}):
        with pytest.raises(LaunchError, match=message):
            engine.load(plan, **options)
    with pytest.raises(LaunchError, match=message):
        scan(
            plan,
            engine.allocate(plan).layout_of_update(plan),
            engine.cpu().ops,
            1,
            engine.ignore_progress,
        )


def test_a_dry_run_and_the_flag_name_the_method(tmp_path):
    to_int4(save_model(dense(), tmp_path), ACT_ORDER)
    settings = Settings(model_path=str(tmp_path), quantization="gptq_marlin")
    report = dry_run_report(resolve(checkpoint_options(settings)))
    assert "gptq, 4 bits, groups of 32, act-order" in report


@pytest.mark.parametrize("name", ["weight_zero_point", "weight_g_idx"])
def test_a_w4a16_layer_may_lack_a_tensor_only_if_the_config_has_such_layers(tmp_path, name):
    scheme = Scheme("w4a16", act_order=True)
    to_int4(save_model(dense(), tmp_path), scheme)
    with edit_tensors(tmp_path) as tensors:
        del tensors[f"{DOWN}.{name}"]
    with pytest.raises(LaunchError, match=rf"lack {DOWN}\.{name}"):
        engine.plan_for(tmp_path)
    config, plain = scheme.config(), Scheme("w4a16", symmetric=True).config()
    config["config_groups"]["group_1"] = plain["config_groups"]["group_0"]
    edit_config(tmp_path, quantization_config=config)
    engine.plan_for(tmp_path)


@pytest.mark.parametrize("suffix", ["", "_packed", ".weight_packed", ".qweight"])
def test_fused_experts_are_refused_only_if_they_are_4_bit(tmp_path, suffix):
    to_int4(save_model(sparse(), tmp_path, save_original_format=False), AWQ)
    engine.plan_for(tmp_path)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    with edit_tensors(tmp_path) as tensors:
        tensors[name + suffix] = tensors.pop(name)[..., ::8].int()
    with pytest.raises(LaunchError, match=rf"{name}{suffix} .* one by one"):
        engine.plan_for(tmp_path)


def w4a16(format="pack-quantized", **weights):
    config = Scheme("w4a16").config() | {"format": format}
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AWQ.config() | {"version": "GEMV"}, "awq's gemv layout"),
        (
            AWQ.config() | {"quant_method": "AWQ", "version": "AWQLinearVersion.GEMV"},
            "s gemv layout",
        ),
        (AWQ.config() | {"backend": "llm-awq"}, "awq's llm-awq layout"),
        (ACT_ORDER.config() | {"bits": 8}, "gptq in 8 bits"),
        (ACT_ORDER.config() | {"dynamic": {"+:.*down.*": {"bits": 3}}}, "gptq in 3 bits"),
        (ACT_ORDER.config() | {"checkpoint_format": "marlin"}, "gptq's marlin layout"),
        (ACT_ORDER.config() | {"pack_dtype": "int16"}, "packed in int16"),
        (w4a16(num_bits=8, symmetric=True), "int8 in the format pack-quantized"),
        (w4a16("mxfp4-pack-quantized", type="float", symmetric=True), "mxfp4-pack-quantized"),
        (w4a16(None, type="float", symmetric=True), "float4 in groups other than 16"),
        (w4a16(strategy="tensor"), "int4 with one scale for a tensor"),
        (w4a16("mxfp8-quantized", type="float", num_bits=8, symmetric=True), "MXFP8"),
        (w4a16("marlin-24"), "format marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "modelopt NVFP4_AWQ"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_format_that_we_cannot_run_is_refused_from_the_config(
    tiny_folder, tmp_path, config, cause
):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"no header is read")
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(LaunchError, match=f"{cause}, which is not supported. Use .* AWQ"):
        engine.plan_for(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "qweight .* is quantized, but config.json has no quantization_config"),
        (AWQ._replace(group_size=16).config(), "2 groups for 64 inputs"),
        (ACT_ORDER.config(), "qweight .* has the shape"),
    ],
    ids=["none", "group-size", "method"],
)
def test_a_config_that_is_not_the_weights_own(tmp_path, config, message):
    to_int4(save_model(dense(), tmp_path), AWQ)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(LaunchError, match=message):
        engine.plan_for(tmp_path)

"""The 8-bit paths: on the CPU, and on the simulated GPU."""

import functools
import json

import pytest
import torch

from launcher.settings.parse import parse
from server.errors import LaunchError, UsageError
from server.platforms.cuda.fp8 import FP8
from tests import simulator as gpu
from tests.simulator import Simulator
from tests.support import engine
from tests.support.editing import edit_config, edit_tensors, to_fp8
from tests.support.models import copy_checkpoint, save_model, tiny_model, tiny_moe
from tests.support.process import ServerProcess

pytestmark = pytest.mark.usefixtures("inference_mode")
CUDA = gpu.CUDA | {"cuda_graph_max_bs": 1}
CUBLAS = ["_quantize_kernel", "aten._scaled_mm.default"]
PACKED = ["packed_matmul_kernel", "sum_splits_kernel"]
DEQUANTIZED = ["dequantize_kernel", "aten.mm.out"]


def quantize(folder, scaling):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = tensors[name] * (0.3 if "k_proj" in name else 0.1)  # unequal scales
    to_fp8(folder, "fp8" if scaling == "block" else "compressed-tensors", scaling)
    return folder


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """qkv is 1024 x 512, o 512 x 512, gate_up 2048 x 512 and down 512 x 1024."""
    model = tiny_model(hidden_size=512, intermediate_size=1024, head_dim=128, num_hidden_layers=1)

    def plan(scaling):
        folder = save_model(model, tmp_path_factory.mktemp(scaling))
        return engine.plan_for(quantize(folder, scaling))

    return functools.cache(plan)


def assert_close_to_dequantized(loaded, plan, tokens=range(70)):
    expected = engine.forward(engine.load(plan, cuda_graph_max_bs=0, dequantize=True), tokens)
    error = engine.forward(loaded, tokens) - expected
    assert error.norm() < 0.1 * (expected - expected.mean()).norm()


def kept(loaded):
    return {name for name, (block,) in loaded.storage.blocks.items() if block.dtype == FP8}


@pytest.mark.parametrize(
    ("scaling", "backend"), [("tensor", "triton"), ("channel", "torch_native"), ("block", "triton")]
)
def test_weights_that_stay_8_bit_agree_with_dequantized_ones(plans, scaling, backend, simulator):
    options = CUDA | {"attention_backend": backend, "require_quantization": True}
    loaded = engine.load(plans(scaling), **options)
    assert loaded.allocation.notes[0].startswith("FP8: 4 matrices stay 8-bit, 0 are")
    assert_close_to_dequantized(loaded, plans(scaling))


def launches(plan, tokens, **gpu):
    """Return what the down projection launches, after checking that every matrix stays 8-bit."""
    with Simulator(**gpu) as simulator:
        loaded = engine.allocate(plan, **CUDA)
        assert loaded.allocation.notes[0].startswith("FP8: 4 matrices stay 8-bit, 0 are")
        down = loaded.runner.model.layers[0].mlp.down
        x = torch.ones(tokens, plan.config.intermediate_size, device="cuda")
        with simulator.counting() as counts:
            down(x)
    return counts.launches


@pytest.mark.parametrize(
    ("scaling", "capability", "tokens", "expected"),
    [
        ("block", (9, 0), 16, PACKED),
        ("block", (9, 0), 100, CUBLAS),
        ("block", (8, 9), 100, PACKED),
        ("block", (8, 9), 257, DEQUANTIZED),
        ("block", (10, 0), 100, PACKED),
        ("channel", (8, 9), 100, CUBLAS),
        ("channel", (8, 0), 100, PACKED),
    ],
)
def test_the_capability_and_the_tokens_choose_the_matmul(
    plans, scaling, capability, tokens, expected
):
    assert launches(plans(scaling), tokens, capability=capability) == expected


@pytest.mark.parametrize(("cuda", "expected"), [("12.8", PACKED), ("13.0", CUBLAS)])
def test_cublas_takes_blocks_only_from_cuda_12_9(plans, monkeypatch, cuda, expected):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert launches(plans("block"), 100) == expected


def test_a_width_that_cublas_cannot_take_stays_8_bit(tmp_path):
    folder = save_model(tiny_model(intermediate_size=72, num_hidden_layers=1), tmp_path)
    assert launches(engine.plan_for(quantize(folder, "channel")), 100) == PACKED


@pytest.mark.parametrize(("scaling", "capability"), [("tensor", (8, 0)), ("block", (8, 9))])
def test_older_gpus_multiply_by_the_packed_8_bits(plans, scaling, capability):
    expected = engine.forward(engine.load(plans(scaling), dequantize=True), range(20))
    with Simulator(capability=capability):
        loaded = engine.load(plans(scaling), **CUDA, require_quantization=True)
        torch.testing.assert_close(engine.forward(loaded, range(20)), expected, atol=1e-3, rtol=0)


def test_a_refusal_by_torch_costs_a_warning_and_no_step(plans, caplog):
    def refuses(*args, **kwargs):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")

    with Simulator(scaled_mm=refuses):
        loaded = engine.load(plans("block"), **CUDA)
        assert len(kept(loaded)) == 4
        assert_close_to_dequantized(loaded, plans("block"))
    assert caplog.text.count("torch refused an FP8 matmul") == 1


def test_running_out_of_memory_is_not_taken_for_a_refusal(plans):
    def has_no_room(*args, **kwargs):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        launches(plans("channel"), 100, scaled_mm=has_no_room)


def test_the_flag_dequantizes_all(plans, simulator):
    assert not kept(engine.allocate(plans("channel"), **CUDA, dequantize=True))


@pytest.mark.slow
def test_the_flag_reaches_a_servers_rank(tiny, tmp_path):
    folder = quantize(save_model(tiny, tmp_path), "channel")
    with ServerProcess(folder, *gpu.FLAGS, "--dequantize", env=gpu.environment()) as server:
        assert server.wait_ready().generate([1, 2, 3], max_new_tokens=2)["output_ids"]
        assert "FP8: 0 matrices stay 8-bit" in server.log


def test_the_flag_excludes_its_opposite():
    with pytest.raises(UsageError, match="only one of --dequantize and --quantization"):
        parse(["--dequantize", "--quantization", "fp8"], {})


def test_a_method_named_by_flag_must_really_run(plans):
    options = CUDA | {"attention_backend": "torch_native", "require_quantization": True}
    message = "--quantization .* finds no matrix that can stay 8-bit"
    with pytest.raises(LaunchError, match=message), Simulator(capability=(8, 6)):
        engine.allocate(plans("tensor"), **options)


def assert_equals_dequantized(loaded, plan):
    expected = engine.forward(engine.load(plan, dequantize=True), range(20))
    torch.testing.assert_close(engine.forward(loaded, range(20)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])
def test_the_cpu_multiplies_by_the_mapped_8_bits(plans, scaling):
    loaded = engine.load(plans(scaling), mapped=True, require_quantization=True)
    assert loaded.allocation.notes[0].startswith("FP8: 4 matrices stay 8-bit, 0 are")
    assert loaded.mapped.blocks.keys() == loaded.storage.blocks.keys()
    assert_equals_dequantized(loaded, plans(scaling))


def test_experts_stay_8_bit_on_a_gpu_that_has_no_fp8_matmul(tmp_path):
    to_fp8(
        save_model(tiny_moe("qwen3_moe", moe_intermediate_size=32), tmp_path),
        "fp8",
        "block",
        (16, 16),
    )
    plan = engine.plan_for(tmp_path)
    expected = engine.forward(engine.load(plan, dequantize=True), range(9))
    with Simulator(capability=(8, 0)):
        loaded = engine.load(plan, **CUDA)
        assert "experts" in {name.split(".")[2] for name in kept(loaded)}
        torch.testing.assert_close(engine.forward(loaded, range(9)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("expert", range(4))
def test_verification_finds_a_nan_in_an_8_bit_expert(tmp_path, expert):
    to_fp8(save_model(tiny_moe("qwen3_moe", moe_intermediate_size=32), tmp_path), "fp8", "tensor")
    name = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    with edit_tensors(tmp_path) as tensors:
        tensors[name].view(torch.uint8)[3, 5] = (0x7F, 0xFF)[expert % 2]
    with pytest.raises(LaunchError, match=f"{name} .* not finite"):
        engine.load(engine.plan_for(tmp_path), mapped=True)


@pytest.mark.parametrize(
    ("scaling", "config"),
    [
        ("channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("channel", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("block", {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}),
        ("tensor", None),
    ],
    ids=["fbgemm", "modelopt", "no-method", "4-d-scales", "side-file"],
)
def test_other_spellings(tiny_folder, tmp_path, scaling, config):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    to_fp8(folder, "compressed-tensors", scaling)
    expected = engine.logprobs(folder, range(9))
    edit_config(folder, quantization_config=config)
    if config is None:
        side = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(side))
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_scale", "input_scale_ub")] = torch.ones(1)
            if scaling == "block":
                tensors[name] = tensors[name][:, None, :, None]
    assert torch.equal(engine.logprobs(folder, range(9)), expected)

"""Experts stacked as [experts, inputs, outputs], as in Qwen3-VL's published mixtures."""

import pytest
import torch

from server.errors import LaunchError
from tests.support import engine
from tests.support.buffers import WithTensors
from tests.support.editing import edit_config, edit_tensors, stack_experts
from tests.support.models import save_model, tiny_moe
from tests.support.reference import assert_loaded_matches
from tests.support.vision import save_vision_model, tiny_vision_model

pytestmark = pytest.mark.usefixtures("inference_mode")


def test_qwen3_vl_as_it_is_published(tmp_path):
    model = tiny_vision_model("qwen3_vl_moe")
    save_vision_model(model, tmp_path)
    stack_experts(tmp_path, model, transposed=True)
    assert_loaded_matches(engine.load(engine.plan_for(tmp_path), mapped=True), model)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("width", [32, 64], ids=["square-gate-up", "square-down"])
def test_a_square_stack_follows_the_other_one(tmp_path, width, transposed):
    model = tiny_moe("qwen3_moe", moe_intermediate_size=width)
    stack_experts(save_model(model, tmp_path), model, transposed=transposed)
    assert_loaded_matches(engine.load(engine.plan_for(tmp_path), mapped=True), model)


@pytest.mark.parametrize("options", [{"mapped": True}, {"use_mmap": False}], ids=str)
@pytest.mark.parametrize("load_format", ["auto", "fastsafetensors"])
def test_ranks_hold_the_parts_of_each_expert(tmp_path, load_format, options):
    model = tiny_moe("qwen3_moe", moe_intermediate_size=80)
    stack_experts(save_model(model, tmp_path), model, transposed=True)
    plan, x = engine.plan_for(tmp_path, tp_size=2, load_format=load_format), torch.randn(9, 64)
    terms = []
    for rank in range(2):
        device = engine.cpu()
        device.group.rank = rank  # of a group of one, so that nothing is summed
        loaded = engine.allocate(plan, on=device, **options)
        loaded.commit(plan, engine.ignore_progress)
        terms.append(WithTensors(loaded.runner.model.layers[1].mlp)(x))
    expected = model.model.layers[1].mlp(x[None])[0]
    torch.testing.assert_close(sum(terms), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("block", [(16, 32), (1, 999), (999, 999)], ids=["block", "row", "expert"])
def test_fp8_scales_are_transposed_with_their_weights(tmp_path, block):
    model = tiny_moe("qwen3_moe", moe_intermediate_size=32)
    stack_experts(save_model(model, tmp_path), model, transposed=True)
    with edit_tensors(tmp_path) as tensors:
        for name, weight in model.state_dict().items():
            if weight.dim() == 3:
                count, height, width = weight.shape
                tall, wide = map(min, block, (height, width))
                scales = (torch.rand(count, height // tall, width // wide) + 0.5) / 64
                spread = scales.repeat_interleave(tall, 1).repeat_interleave(wide, 2)
                values = (weight / spread).to(torch.float8_e4m3fn)
                weight.copy_(values.float() * spread)
                tensors[name] = values.mT.contiguous()
                scales = scales.flatten() if tall == height else scales.mT.contiguous()
                tensors[f"{name}_scale_inv"] = scales
    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    edit_config(tmp_path, quantization_config=config)
    for options in ({"mapped": True, "require_quantization": True}, {"dequantize": True}):
        assert_loaded_matches(engine.load(engine.plan_for(tmp_path), **options), model)


def test_a_stack_of_neither_shape_is_refused(tmp_path):
    model = tiny_moe("qwen3_moe")
    stack_experts(save_model(model, tmp_path), model, transposed=True)
    edit_config(tmp_path, moe_intermediate_size=20)
    with pytest.raises(LaunchError, match=r"gate_up_proj .* has the shape \[7, 64, 42\]"):
        engine.plan_for(tmp_path)

"""Files from AutoAWQ, AutoGPTQ and ModelOpt, which `make test-quantizers` installs."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from safetensors.torch import load_file

from tests.support import engine
from tests.support.editing import edit_config
from tests.support.int4 import Scheme, pack, quantized
from tests.support.models import save_model, tiny_model, tiny_moe
from tests.support.reference import assert_loaded_matches


def import_alone(name):
    """Import a module without its package's `__init__`, which needs an older transformers."""
    package = name.partition(".")[0]
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(name)


def by_library(rounded, scheme):
    """Check that the library packs the same tensors as our tests, and restores the weights."""
    height, width = rounded.values.shape
    linear = torch.nn.Linear(width, height, bias=False)
    linear.weight.data = restored = rounded.restored()
    scales, zeros = rounded.scales.float(), rounded.zeros.float()
    if scheme.layout == "awq":
        kind = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
        layer = kind.from_linear(linear, 4, 32, scales=scales.t().contiguous(), zeros=zeros.t())
        unpack = import_alone("awq.utils.packing_utils").dequantize_gemm
        theirs = unpack(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
    else:
        kind = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
        layer = kind(4, scheme.group_size, width, height, bias=False)
        layer.pack(linear, scales, zeros, rounded.groups)
        theirs = layer(torch.eye(width))
    assert torch.equal(theirs.t(), restored)
    tensors = {name: tensor.contiguous() for name, tensor in layer.state_dict().items()}
    torch.testing.assert_close(tensors, pack(rounded, scheme), atol=0, rtol=0, check_dtype=False)
    return tensors


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("awq"),
        Scheme("gptq"),
        Scheme("gptq", symmetric=True, act_order=True),
        Scheme("gptq", -1),
    ],
    ids=str,
)
def test_logprobs(scheme, tmp_path):
    model = quantized(tiny_model(), tmp_path, scheme, packer=by_library)
    loaded = engine.load(engine.plan_for(tmp_path), mapped=True, require_quantization=True)
    assert_loaded_matches(loaded, model)


@pytest.mark.filterwarnings("ignore")  # the library's, about its own use of torch
@pytest.mark.parametrize(
    "recipe", ["DEFAULT", "PER_CHANNEL_PER_TOKEN", "2D_BLOCKWISE_WEIGHT_ONLY"], ids=str.lower
)
@pytest.mark.parametrize("in_config", [True, False], ids=["config", "side-file"])
def test_what_modelopt_exports(recipe, in_config, tmp_path):
    from modelopt.torch import export, quantization
    from transformers import AutoModelForCausalLM

    save_model(tiny_model("qwen2", hidden_size=256, intermediate_size=512), tmp_path)
    source, model = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    config = getattr(quantization, f"FP8_{recipe}_CFG")
    quantization.quantize(source, config, lambda model: model(torch.arange(20)[None]))
    export.export_hf_checkpoint(source, export_dir=tmp_path)
    if not in_config:
        edit_config(tmp_path, quantization_config=None)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if (scale := tensors.get(f"{name}_scale")) is not None:
            down, across = scale.shape[::2] if scale.dim() == 4 else (scale.numel(), 1)
            blocks = tensors[name].float().view(down, len(weight) // down, across, -1)
            weight.data = (blocks * scale.view(down, 1, across, 1)).view_as(weight)
    with torch.inference_mode():
        loaded = engine.load(engine.plan_for(tmp_path), mapped=True, require_quantization=True)
        assert_loaded_matches(loaded, model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("in_config", [True, False], ids=["config", "side-file"])
def test_what_modelopt_exports_in_nvfp4(recipe, family, in_config, tmp_path):
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from transformers import AutoModelForCausalLM

    is_dense = family == "qwen2"
    model = tiny_model(family) if is_dense else tiny_moe(family, moe_intermediate_size=32)
    source = AutoModelForCausalLM.from_pretrained(save_model(model, tmp_path))
    config = getattr(quantization, recipe)
    quantization.quantize(source, config, lambda model: model(torch.arange(200)[None]))
    export.export_hf_checkpoint(source, export_dir=tmp_path)
    if not in_config:
        edit_config(tmp_path, quantization_config=None)
    tensors = load_file(tmp_path / "model.safetensors")
    restored = {name: tensor for name, tensor in tensors.items() if "_scale" not in name}
    for name, values in restored.items():
        if values.dtype == torch.uint8:
            shape = torch.Size((len(values), 2 * values.shape[1]))
            restored[name] = NVFP4QTensor(shape, torch.float32, values).dequantize(
                scale=tensors[f"{name}_scale"],
                double_scale=tensors[f"{name}_scale_2"],
                block_sizes={-1: 16},
            )
    model = type(model).from_pretrained(None, config=model.config, state_dict=restored)
    with torch.inference_mode():
        loaded = engine.load(engine.plan_for(tmp_path), mapped=True, require_quantization=True)
        assert " 0 are dequantized" in loaded.allocation.notes[0]
        assert_loaded_matches(loaded, model)

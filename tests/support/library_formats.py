"""INT8 and NVFP4 checkpoints of any architecture, quantized by the compressed-tensors library."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_model

PROJECTIONS = ("proj.weight", "proj_qkv.weight", "proj_z.weight")


def compress(tensors, preset, folder):
    """Quantize the projections in `tensors` in place, and add the scheme to `folder`'s config."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    # A list of layers stands for the model, since transformers' experts are not linear layers.
    names = [name for name in tensors if name.endswith(PROJECTIONS)]
    layers = torch.nn.Sequential(*(_linear(tensors.pop(name)) for name in names))
    apply_quantization_config(layers, QuantizationConfig(config_groups={preset: ["Linear"]}))
    for layer in layers:
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(str(folder))
    for name, layer in zip(names, layers, strict=True):
        tensors |= layer.state_dict(prefix=name.removesuffix("weight"))
    return dict(zip(names, layers, strict=True))


def library_quantized(model, folder, preset):
    """Save `model` quantized, and return it with the weights that the library restores."""
    with torch.inference_mode(False), torch.no_grad():
        original = load_file(file := save_model(model, folder) / "model.safetensors")
        layers = compress(tensors := dict(original), preset, folder)
        restored = {name: restore(layer) for name, layer in layers.items()}
        reference = type(model).from_pretrained(
            None, config=model.config, state_dict=original | restored
        )
        save_file(tensors, file, {"format": "pt"})
    return reference


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def _calibrate(layer):
    """Take each scale from the extremes of its weights, so that every matrix has its own."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, global_scale = layer.weight.float(), None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(weight.amin(), weight.amax())
        layer.weight_global_scale.data.copy_(global_scale)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data.fill_(1)
    groups, scheme = weight.view(*layer.weight_scale.shape, -1), layer.quantization_scheme.weights
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme, global_scale)
    layer.weight_scale.data.copy_(scale)


def restore(layer):
    """Dequantize to float32. The library's own decompression would round NVFP4 to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    if (packed := getattr(layer, "weight_packed", None)) is None:
        values = layer.weight
    else:
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(
        values,
        layer.weight_scale.float(),
        args=layer.quantization_scheme.weights,
        global_scale=getattr(layer, "weight_global_scale", None),
        dtype=torch.float32,
    )

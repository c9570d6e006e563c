"""W4A16 checkpoints as the compressed-tensors library writes them."""

import torch


def save_w4a16(source, destination, preset, **weights):
    """Returns transformers' model with the weights that the library itself restores."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if getattr(module, "quantization_scheme", None):
            groups = module.weight.detach().view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            module.weight_scale.data.copy_(scale)
            module.weight_zero_point.data.copy_(zero)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(destination)
    compressor.update_config(str(destination))
    compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False
    return model

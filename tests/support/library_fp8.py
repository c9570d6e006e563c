"""FP8 checkpoints as the compressed-tensors library writes them."""

import shutil

import torch

SCHEMES = {"tensor": "FP8", "channel": "FP8_DYNAMIC", "block": "FP8_BLOCK"}


def save_fp8(source, destination, strategy):
    """Returns transformers' model with the weights that the library itself restores from FP8."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = QuantizationConfig(config_groups={SCHEMES[strategy]: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            peaks = _peaks(module.weight.detach().abs(), scheme.weights)
            scale, _ = calculate_qparams(-peaks, peaks, scheme.weights)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(destination)
    compressor.update_config(str(destination))
    for path in source.glob("tokenizer*.json"):
        shutil.copy(path, destination)

    compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False  # or the library would also round the activations
    return model


def _peaks(magnitudes, weights):
    whole = {"tensor": magnitudes.shape, "channel": (1, magnitudes.shape[1])}
    block = weights.block_structure or whole[weights.strategy]
    return torch.nn.functional.max_pool2d(magnitudes[None], tuple(block), ceil_mode=True)[0]

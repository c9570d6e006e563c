"""Generates the checkpoints that `served` checks, and scores tokens on them with transformers.

A checkpoint repeats its first layers. It is then quick to quantize, and transformers needs only
one copy of them in float32, while the server still reads every layer from the GPU's memory.
"""

import json
import re
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from benchmarks.checkpoints import generate, generate_hybrid
from tests.support import int4

_LAYER = re.compile(r"(?<=layers\.)\d+")
_FP8_MAX, _BLOCK, _ADAPTER_RANK = 448, 128, 16


class Checkpoint(NamedTuple):
    shape: tuple  # of the layers that are repeated, as `generate` or `generate_hybrid` takes it
    repeats: int
    change: str = ""  # a key of `_CHANGES`
    is_hybrid: bool = False


def save(checkpoint, folder):
    """Save `served`, and `reference` with one copy of the layers that `served` stands for."""
    served, reference = folder / "served", folder / "reference"
    (generate_hybrid if checkpoint.is_hybrid else generate)(reference, *checkpoint.shape)
    shutil.copytree(reference, served, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((served / "config.json").read_text())
    text_config, path = config.get("text_config", config), reference / "model.safetensors"
    period, tensors = text_config["num_hidden_layers"], load_file(path)
    if checkpoint.change:
        effective = dict(tensors)
        config |= _CHANGES[checkpoint.change](tensors, effective, folder, checkpoint.repeats)
        path.unlink()  # `tensors` may map it
        save_file({name: t.bfloat16() for name, t in effective.items()}, path, {"format": "pt"})

    weight_map = {}
    for repeat in range(checkpoint.repeats):
        file, shard = f"model-{repeat}.safetensors", _shifted(tensors, repeat * period)
        shard = {name: tensor for name, tensor in shard.items() if name not in weight_map}
        save_file(shard, served / file)
        weight_map |= dict.fromkeys(shard, file)
    (served / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    text_config = config.get("text_config", config)
    text_config["num_hidden_layers"] *= checkpoint.repeats
    if checkpoint.is_hybrid:
        text_config["layer_types"] *= checkpoint.repeats
    (served / "config.json").write_text(json.dumps(config))


def _shifted(tensors, layers):
    return {
        _LAYER.sub(lambda match: str(int(match[0]) + layers), name): tensor
        for name, tensor in tensors.items()
    }


def _projections(tensors):
    return [name for name in tensors if name.endswith("proj.weight")]


def _to_awq(tensors, effective, folder, repeats):
    scheme = int4.Scheme("awq", group_size=_BLOCK)
    for name, rounded in int4.quantize(tensors, scheme):
        effective[name] = rounded.restored()
    return {"quantization_config": scheme.config()}


def _to_fp8(tensors, effective, suffix, by_block):
    for name in _projections(tensors):
        rows, columns = tensors[name].shape
        height, width = (_BLOCK, _BLOCK) if by_block else (1, columns)
        blocks = tensors[name].float().view(rows // height, height, columns // width, width)
        # Vary the scales, so that reading a neighbour's gives a wrong result.
        scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
        scales *= 1 + 3 * torch.rand_like(scales)
        values = (blocks / scales).to(torch.float8_e4m3fn)
        tensors[name], tensors[name + suffix] = values.view(rows, columns), scales[:, 0, :, 0]
        effective[name] = (values.float() * scales).view(rows, columns)


def _to_fp8_blocks(tensors, effective, folder, repeats):
    _to_fp8(tensors, effective, "_scale_inv", by_block=True)
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}}


def _to_fp8_channels(tensors, effective, folder, repeats):
    _to_fp8(tensors, effective, "_scale", by_block=False)
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    return {"quantization_config": config}


def _add_adapter(tensors, effective, folder, repeats):
    """Save an adapter for a checkpoint with one repeated layer, and merge it into the reference."""
    matrices = {}
    for name in _projections(tensors):
        rows, columns = tensors[name].shape
        a, b = torch.randn(_ADAPTER_RANK, columns) / 16, torch.randn(rows, _ADAPTER_RANK) / 16
        effective[name] = tensors[name] + b @ a
        module = f"base_model.model.{name.removesuffix('.weight')}"
        matrices |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    copies = (item for layer in range(repeats) for item in _shifted(matrices, layer).items())
    (adapter := folder / "adapter").mkdir()
    save_file({name: t.clone() for name, t in copies}, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _ADAPTER_RANK, "lora_alpha": _ADAPTER_RANK}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return {}


# Each changes the served tensors and those that they stand for, and returns keys for the config.
_CHANGES = {
    "awq": _to_awq,
    "fp8-blocks": _to_fp8_blocks,
    "fp8-channels": _to_fp8_channels,
    "adapter": _add_adapter,
}


class Score(NamedTuple):
    logprob: float
    best: float  # the highest log-probability at this position
    spread: float  # the standard deviation of its logits


@torch.inference_mode()
def score(checkpoint, folder, sequences, count):
    """Return a `Score` for each of the last `count` tokens of each sequence, from the CPU."""
    logging.disable_progress_bar()
    model, loaded = AutoModelForCausalLM.from_pretrained(
        folder / "reference", dtype=torch.float32, output_loading_info=True
    )
    assert not loaded["missing_keys"], loaded
    model.model.layers.extend(list(model.model.layers) * (checkpoint.repeats - 1))
    model.config.num_hidden_layers *= checkpoint.repeats
    if getattr(model.config, "layer_types", None):
        model.config.layer_types *= checkpoint.repeats
    scores = []
    for tokens in sequences:
        logits = model(torch.tensor([tokens[:-1]]), use_cache=False, logits_to_keep=count).logits[0]
        rows = zip(logits.log_softmax(1), tokens[-count:], strict=True)
        scores.append([Score(*map(float, (row[t], row.max(), row.std()))) for row, t in rows])
    return scores

"""4-bit checkpoints, by rounding to the nearest. `make test-quantizers` holds the packing here to
that of AutoAWQ and AutoGPTQ, and the default tests hold it to compressed-tensors'.
"""

import shutil
import zlib
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.editing import edit_config
from tests.support.models import save_model


class Scheme(NamedTuple):
    layout: str
    group_size: int = 32  # -1 is a whole row
    symmetric: bool = False
    act_order: bool = False
    v2: bool = False  # GPTQ's second format, whose zero points are as they are meant

    def config(self):
        if self.layout == "awq":
            keys = {"version": "gemm", "zero_point": True}
        elif self.layout == "gptq":
            keys = {"sym": self.symmetric, "desc_act": self.act_order}
            keys["checkpoint_format"] = "gptq_v2" if self.v2 else "gptq"
        else:
            weights = {"type": "int", "num_bits": 4, "symmetric": self.symmetric}
            weights |= {"group_size": self.group_size, "actorder": self.act_order and "group"}
            groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
            keys = {"format": "pack-quantized", "config_groups": groups}
            return {"quant_method": "compressed-tensors", **keys}
        return {"quant_method": self.layout, "bits": 4, "group_size": self.group_size, **keys}


class Rounded(NamedTuple):
    values: torch.Tensor  # [outputs, inputs], from 0 to 15
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor
    groups: torch.Tensor  # of each input

    def restored(self):
        return (self.values - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def round_to_nearest(weight, scheme, seed=0):
    """With act-order, the groups are of inputs in a random order."""
    weight, width = weight.float(), weight.shape[1]
    size = scheme.group_size if scheme.group_size > 0 else width
    order = torch.arange(width)
    if scheme.act_order:
        order = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
    grouped = torch.nn.functional.pad(weight[:, order], (0, -width % size)).unflatten(1, (-1, size))
    low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
    reach = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
    scales = (
        (reach / 15).clamp(min=1e-5).to(torch.bfloat16 if scheme.layout == "w4a16" else torch.half)
    )
    zeros = (-low / scales).round().clamp(0, 15).int()
    zeros = torch.full_like(zeros, 8) if scheme.symmetric else zeros
    groups = order.argsort() // size
    values = (weight / scales.float()[:, groups]).round_().add_(zeros[:, groups]).clamp_(0, 15)
    return Rounded(values.int(), scales, zeros, groups.int())


def words(values, order=range(8)):
    """Eight neighbours of a row in each int32. Nibble i has the one that `order[i]` names."""
    eights = torch.nn.functional.pad(values, (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[:, :, place] << 4 * nibble for nibble, place in enumerate(order))


def pack(rounded, scheme):
    """A layer's tensors, by the last parts of their names."""
    values, scales, zeros, groups = rounded
    if scheme.layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": words(values.t(), order), "qzeros": words(zeros.t(), order)}
        tensors["scales"] = scales.t()
    elif scheme.layout == "gptq":
        tensors = {"qweight": words(values).t(), "scales": scales.t(), "g_idx": groups}
        tensors["qzeros"] = words((zeros.t() - int(not scheme.v2)) & 15)
    else:
        tensors = {"weight_packed": words(values), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(values.shape)
        tensors |= {} if scheme.symmetric else {"weight_zero_point": words(zeros.t()).t()}
        tensors |= {"weight_g_idx": groups} if scheme.act_order else {}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def quantize(tensors, scheme, suffixes=("proj.weight",), packer=pack):
    """Replaces each matrix of those names in `tensors`, and yields its name and its rounding."""
    for name in [name for name in tensors if name.endswith(suffixes)]:
        rounded = round_to_nearest(tensors.pop(name), scheme, zlib.crc32(name.encode()))
        module = name.removesuffix("weight")
        tensors |= {module + last: tensor for last, tensor in packer(rounded, scheme).items()}
        yield name, rounded


def to_int4(folder, scheme, **options):
    """Returns the state dict that the result stands for."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    restored = dict(tensors)
    restored |= {name: each.restored() for name, each in quantize(tensors, scheme, **options)}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=scheme.config())
    return restored


def quantized(model, folder, scheme, **options):
    """Saves it in 4 bits, and returns transformers' model of the weights that those stand for."""
    from transformers import AutoModelForCausalLM

    plain = shutil.copytree(save_model(model, folder), folder / "plain")
    save_file(to_int4(folder, scheme, **options), plain / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(plain).eval()

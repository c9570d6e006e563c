"""Finds the scales of an 8-bit matrix: one per tensor, per row or per block."""

from collections.abc import Sequence

from msgspec.structs import replace

from server.errors import LaunchError
from server.layers.parameters import Parameter, Part, Scale, Source
from server.layers.quantization.method import (
    FLOATS,
    QuantConfig,
    StoredTensors,
    as_matrix,
    is_transposed,
    take_typed,
    transposed_expert,
)

_SUFFIXES = ("_scale", "_scale_inv")  # both are multipliers, despite the second name


def find_scale(part: Part, weight: Source, stored: StoredTensors, config: QuantConfig) -> Scale:
    name = part.name
    found = next((name + end for end in _SUFFIXES if stored.has(name + end)), None)
    if found is None:
        raise LaunchError(
            f"{stored.where(name)} is {config.layout.upper()}, but it has no weight_scale or "
            "weight_scale_inv. Export the model again, with its scales and config."
        )
    source = take_typed(stored, found, FLOATS)
    if len(source.shape) == 1:
        source = replace(source, shape=(*source.shape, 1), stride=(*source.stride, 1))
    elif source.shape[1::2] == (1, 1) and len(source.shape) == 4:  # ModelOpt's blocks
        source = replace(source, shape=source.shape[::2], stride=source.stride[::2])
    flat, is_one_expert = source, is_transposed(part, stored)
    if is_one_expert and source.shape == (part.shape[0], 1):  # one scale for each expert
        flat = replace(source, shape=(*source.shape, 1), stride=(*source.stride, 1))
    if is_one_expert and len(flat.shape) == 3 and flat.shape[0] == part.shape[0]:
        flat = transposed_expert(flat, part)
    elif part.rows and len(source.shape) == 3:
        flat = as_matrix(source, found, stored)
    (rows, columns), height = weight.shape, part.shape[-2]
    for block in (*config.blocks, (height, columns), (1, columns)):
        expected = -(-rows // block[0]), -(-columns // block[1])
        crosses_experts = rows > height and height % block[0]
        if flat.shape == expected and not crosses_experts:
            return Scale(flat, block)
    raise LaunchError(
        f"{stored.where(found)} has the shape {list(source.shape)}, which for a weight of "
        f"{list(part.shape)} is not per tensor, per channel or per block of a size in "
        f"{stored.config_name}. Check that the config and the weights are of the same model."
    )


def describe_scales(parameters: Sequence[Parameter], config: QuantConfig) -> str:
    """Return a clause that names the kinds of scales, or nothing if there are none."""
    kinds = set()
    for scale in filter(None, (piece.scale for p in parameters for piece in p.pieces)):
        if scale.block in config.blocks:
            kinds.add("{}x{} block".format(*scale.block))
        else:
            kinds.add("per-tensor" if scale.source.shape == (1, 1) else "per-channel")
    return f", {' and '.join(sorted(kinds))} scales" if kinds else ""

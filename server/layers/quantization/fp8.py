"""FP8 (e4m3) weights, with one scale per tensor, per row or per block.

If the device has an FP8 matmul, a matrix's scales become a parameter named `NAME.scale`. Otherwise
the matrix stays in its file's layout (see `packed.py`), or is dequantized while it loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.errors import LaunchError
from server.files import parse
from server.layers.linear import LinearWeight
from server.layers.parameters import Parameter, Part, Piece, Scale, Source
from server.layers.quantization.method import (
    FLOATS,
    QuantConfig,
    StoredTensors,
    as_matrix,
    take_part,
    take_typed,
    unsupported,
)
from server.layers.quantization.packed import PackedMethod, keep_packed

if TYPE_CHECKING:
    from server.core.device import Device
    from server.layers.weights import Weights

FP8 = "float8_e4m3fn"
BLOCK = 128
Scaling = Literal["row", "block"]

_SCALE_SUFFIXES = ("_scale", "_scale_inv")  # both are multipliers, despite the second name
# Activations are scaled dynamically, the KV pool is not quantized, and FP8 is symmetric.
_UNUSED_SUFFIXES = (
    *(f".{kind}_scale" for kind in ("input", "output", "q", "k", "v", "kv", "prob")),
    ".input_scale_ub",
    "_zero_point",
)
_Size = Annotated[int, Meta(gt=0)]


class _Fp8Config(Struct):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: tuple[_Size, _Size] | None = None
    quant_algo: str | None = None


def read_config(method: str, content: dict[str, Any], path: Path) -> QuantConfig:
    config = parse(content, _Fp8Config, path)
    if method == "modelopt":
        algorithm = (config.quant_algo or "").upper()
        if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
            raise unsupported(path, f"modelopt {config.quant_algo or 'and no quant_algo'}")
        return QuantConfig(method, ((BLOCK, BLOCK),) if algorithm == "FP8_PB_WO" else ())
    if config.fmt != "e4m3":
        raise unsupported(path, f"fp8 {config.fmt}")
    if config.expert_dtype != "fp8":
        raise unsupported(path, f"{config.expert_dtype} experts")
    return QuantConfig(method, (config.weight_block_size,) if config.weight_block_size else ())


class Fp8Method(PackedMethod):
    def why_unused(self, name: str) -> str | None:
        unused = name.endswith(_UNUSED_SUFFIXES)
        return "activation and KV scales, and zero points" if unused else None

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        weight = take_part(part, stored)
        if weight.dtype != FP8 or len(weight.shape) != 2:
            return super().plan_piece(part, stored)
        return Piece(weight, part.spans, self._find_scale(part, weight, stored))

    def describe(self, parameters: Sequence[Parameter]) -> str:
        kinds = set()
        for scale in filter(None, (piece.scale for p in parameters for piece in p.pieces)):
            if scale.block in self.config.blocks:
                kinds.add("{}x{} block".format(*scale.block))
            else:
                kinds.add("per-tensor" if scale.source.shape == (1, 1) else "per-channel")
        return self.config.method + (f", {' and '.join(sorted(kinds))} scales" if kinds else "")

    def lay_out(self, parameters: Sequence[Parameter], device: Device) -> list[Parameter]:
        kernels, layout = device.quantized_kernels("fp8"), []
        kept = {}
        if packed := device.quantized_kernels("packed"):
            wanted = [p for p in parameters if packed.keeps_dense_fp8 or p.kind == "experts"]
            kept = keep_packed(wanted)
        for parameter in parameters:
            scaling = _scaling(parameter)
            if kernels and scaling and kernels.can_multiply(scaling, parameter):
                pieces = tuple(replace(piece, scale=None) for piece in parameter.pieces)
                layout.append(replace(parameter, dtype=FP8, pieces=pieces))
                layout.append(_scale_parameter(parameter, scaling))
            else:
                layout += kept.get(parameter.name, [parameter])
        return layout

    def summarize(self, layout: Sequence[Parameter], *, required: bool) -> list[str]:
        kept = self.count_packed(layout) + sum(p.dtype == FP8 and not p.packing for p in layout)
        dequantized, dtype = self.count_dequantized(layout), layout[0].dtype
        if required and not kept:
            raise LaunchError(
                f"--quantization {self.config.method} finds no matrix that can stay 8-bit. "
                f"Leave the flag out to dequantize to {dtype}."
            )
        return [f"FP8: {kept} matrices stay 8-bit, {dequantized} are dequantized to {dtype}"]

    def linear_weight(self, weights: Weights, name: str) -> LinearWeight:
        if (scale := weights.find(f"{name}.scale")) is None:
            return super().linear_weight(weights, name)
        (weight,) = weights.blocks(name)
        linear: LinearWeight = weights.device.quantized_kernels("fp8").weight(weight, scale)
        return linear

    def _find_scale(self, part: Part, weight: Source, stored: StoredTensors) -> Scale:
        name = part.name
        found = next((name + end for end in _SCALE_SUFFIXES if stored.has(name + end)), None)
        if found is None:
            raise LaunchError(
                f"{stored.where(name)} is FP8, but it has no weight_scale or weight_scale_inv. "
                "Export the model again, with its scales and config."
            )
        source = take_typed(stored, found, FLOATS)
        if len(source.shape) == 1:
            source = replace(source, shape=(*source.shape, 1), stride=(*source.stride, 1))
        elif source.shape[1::2] == (1, 1) and len(source.shape) == 4:  # ModelOpt's blocks
            source = replace(source, shape=source.shape[::2], stride=source.stride[::2])
        flat = as_matrix(source, found, stored) if part.rows and len(source.shape) == 3 else source
        (rows, columns), height = weight.shape, part.shape[-2]
        for block in (*self.config.blocks, (height, columns), (1, columns)):
            expected = -(-rows // block[0]), -(-columns // block[1])
            crosses_experts = part.rows and height % block[0]
            if flat.shape == expected and not crosses_experts:
                return Scale(flat, block)
        raise LaunchError(
            f"{stored.where(found)} has the shape {list(source.shape)}, which for a weight of "
            f"{list(part.shape)} is not per tensor, per channel or per block of a size in "
            f"{stored.config_name}. Check that the config and the weights are of the same model."
        )


def _scaling(parameter: Parameter) -> Scaling | None:
    """Return the scaling for an FP8 matmul, or None if the pieces do not agree on one."""
    kinds = {_piece_scaling(piece) for piece in parameter.pieces}
    return kinds.pop() if parameter.kind == "linear" and len(kinds) == 1 else None


def _piece_scaling(piece: Piece) -> Scaling | None:
    if piece.scale is None or piece.interleaved:
        return None
    if piece.scale.source.shape in ((1, 1), (piece.source.shape[0], 1)):
        return "row"
    aligned = not any(edge % BLOCK for span in piece.spans for edge in span)
    return "block" if aligned and piece.scale.block == (BLOCK, BLOCK) else None


def _scale_parameter(parameter: Parameter, scaling: Scaling) -> Parameter:
    """Plan a matrix's scales. Per-tensor scales become per-row, so that fused parts can differ."""
    pieces = []
    for piece in parameter.pieces:
        assert piece.scale is not None
        source = piece.scale.source
        if scaling == "block":
            spans = tuple((start // BLOCK, stop // BLOCK) for start, stop in piece.spans)
        else:
            spans = (piece.rows, (0, 1))
            if source.shape == (1, 1):
                source = replace(source, shape=(piece.source.shape[0], 1), stride=(0, 0))
        pieces.append(Piece(source, spans))
    return Parameter(f"{parameter.name}.scale", "linear", "float32", tuple(pieces))

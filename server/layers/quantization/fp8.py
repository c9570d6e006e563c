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

from server.files import parse
from server.layers.linear import LinearWeight
from server.layers.parameters import Parameter, Part, Piece
from server.layers.quantization.method import (
    QuantConfig,
    StoredTensors,
    take_part,
    unsupported,
)
from server.layers.quantization.packed import PackedMethod, keep_packed
from server.layers.quantization.scales import describe_scales, find_scale

if TYPE_CHECKING:
    from server.core.device import Device
    from server.layers.weights import Weights

FP8 = "float8_e4m3fn"
BLOCK = 128
Scaling = Literal["row", "block"]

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


def read_config(method: str, content: dict[str, Any], path: Path) -> QuantConfig:
    config = parse(content, _Fp8Config, path)
    if config.fmt != "e4m3":
        raise unsupported(path, f"fp8 {config.fmt}")
    if config.expert_dtype != "fp8":
        raise unsupported(path, f"{config.expert_dtype} experts")
    return QuantConfig(method, (config.weight_block_size,) if config.weight_block_size else ())


class Fp8Method(PackedMethod):
    label, bits = "FP8", 8

    def why_unused(self, name: str) -> str | None:
        unused = name.endswith(_UNUSED_SUFFIXES)
        return "activation and KV scales, and zero points" if unused else None

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        piece = take_part(part, stored)
        if piece.source.dtype != FP8 or len(piece.shape) != 2:
            return super().plan_piece(part, stored)
        return replace(piece, scale=find_scale(part, piece.source, stored, self.config))

    def describe(self, parameters: Sequence[Parameter]) -> str:
        return self.config.method + describe_scales(parameters, self.config)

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

    def count_quantized(self, layout: Sequence[Parameter]) -> int:
        return super().count_quantized(layout) + sum(
            p.dtype == FP8 and not p.packing for p in layout
        )

    def linear_weight(self, weights: Weights, name: str) -> LinearWeight:
        if (scale := weights.find(f"{name}.scale")) is None:
            return super().linear_weight(weights, name)
        (weight,) = weights.blocks(name)
        linear: LinearWeight = weights.device.quantized_kernels("fp8").weight(weight, scale)
        return linear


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

"""Symmetric 8-bit integer weights: the W8A8 of compressed-tensors.

The packed kernels multiply them by activations that are not rounded to 8 bits.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from server.layers.parameters import Parameter, Part, Piece
from server.layers.quantization.method import StoredTensors, take_part
from server.layers.quantization.packed import UNUSED_SCALES, PackedMethod
from server.layers.quantization.scales import describe_scales, find_scale


class Int8Method(PackedMethod):
    label, bits = "INT8", 8

    def why_unused(self, name: str) -> str | None:
        unused = name.endswith((*UNUSED_SCALES, "_zero_point"))
        return "activation and KV scales, and zero points" if unused else None

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        piece = take_part(part, stored)
        if piece.source.dtype != "int8" or len(piece.shape) != 2:
            return super().plan_piece(part, stored)
        return replace(piece, scale=find_scale(part, piece.source, stored, self.config))

    def describe(self, parameters: Sequence[Parameter]) -> str:
        return f"{self.config.method}, INT8{describe_scales(parameters, self.config)}"

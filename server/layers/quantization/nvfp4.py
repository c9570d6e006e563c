"""NVFP4 weights, from compressed-tensors and from ModelOpt.

A weight is an e2m1 value, two to a byte with the even input in the low half, times an FP8 scale for
each 16 inputs, times a float32 scale for the matrix. compressed-tensors stores the reciprocal of
that last scale. The packed kernels multiply them by activations that are not rounded to 4 bits.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from server.layers.parameters import FourBit, Parameter, Part, Piece, Scale
from server.layers.quantization.method import FLOATS, StoredTensors, take_typed
from server.layers.quantization.packed import NVFP4_GROUP, UNUSED_SCALES, FourBitMethod


class Nvfp4Method(FourBitMethod):
    label = "NVFP4"

    def canonical(self, name: str) -> str:
        return name.removesuffix("_packed") if name.endswith(".weight_packed") else name

    def why_unused(self, name: str) -> str | None:
        unused = name.endswith((*UNUSED_SCALES, ".input_global_scale", "_zero_point"))
        return "activation and KV scales, and zero points" if unused else None

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        name = part.name
        if part.rows or len(part.shape) != 2 or stored.take(name).dtype != "uint8":
            return super().plan_piece(part, stored)
        height, width = part.shape
        values = stored.take(name, (height, -(-width // 2)))
        groups = -(-width // NVFP4_GROUP)
        scales = take_typed(stored, f"{name}_scale", ("float8_e4m3fn",), (height, groups))
        divides = self.config.method == "compressed-tensors"
        suffix = "_global_scale" if divides else "_scale_2"
        scalar = take_typed(stored, name + suffix, FLOATS, (1,))
        matrix = replace(scalar, shape=(1, 1), stride=(1, 1))  # the experts' kernels need 2-D
        global_scale = Piece(matrix, ((0, 1), (0, 1)), reciprocal=divides)
        four_bit = FourBit("nvfp4", global_scale=global_scale)
        return Piece(values, part.spans, Scale(scales, (1, NVFP4_GROUP)), four_bit=four_bit)

    def describe(self, parameters: Sequence[Parameter]) -> str:
        return f"{self.config.method}, NVFP4"

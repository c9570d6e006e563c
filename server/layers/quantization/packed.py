"""Quantized matrices that stay in their files' layout, so that the files can be mapped.

Part `i` of a weight becomes the parameters `NAME.i` and `NAME.i.scales`, and sometimes `.zeros`,
`.indices` or `.global_scale`. These tensors are its roles. For a layer's experts, each role is one
stack of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol

from msgspec.structs import replace

from server.core.buffer import B
from server.core.kernels import Blocks, RoutedExperts, split_matrices
from server.errors import LaunchError
from server.layers.parameters import (
    MATRICES,
    WORD,
    Layout,
    Packing,
    Parameter,
    ParameterSpec,
    Piece,
    Source,
    Span,
)
from server.layers.quantization.method import FLOATS, QuantConfig, QuantMethod, StoredTensors

if TYPE_CHECKING:
    from server.core.config import ExpertsConfig
    from server.core.device import Device
    from server.layers.linear import LinearWeight
    from server.layers.weights import Weights

INPUT_MAJOR = ("awq", "gptq")  # the layouts that are stored as [inputs, outputs]
ROLES = ("", ".scales", ".zeros", ".indices", ".global_scale")
# How many outputs and inputs one stored element holds.
PER_ELEMENT: dict[Layout, tuple[int, int]] = {
    "awq": (WORD, 1),
    "gptq": (1, WORD),
    "w4a16": (1, WORD),
    "fp8": (1, 1),
    "int8": (1, 1),
    "nvfp4": (1, 2),
}
NVFP4_GROUP = 16  # inputs that share a scale
UNUSED_SCALES = tuple(f".{kind}_scale" for kind in ("input", "output", "q", "k", "v"))
_FUSED_SUFFIXES = ("", "_packed", ".weight")  # quantizers name a stack of experts in several ways
SCRATCH_BYTES = 128 << 20  # the most that a GPU dequantizes at a time, for a step with many tokens
_CPU_LANES = 16  # outputs that share a scale must fill whole vectors in the CPU's kernels
_MAX_ACT_ORDER_GROUPS = 1024  # the CPU's kernels keep a table of the groups on the stack


class PackedMatrix(NamedTuple, Generic[B]):
    packing: Packing
    values: B
    scales: B
    zeros: B | None = None
    indices: B | None = None
    global_scale: B | None = None


class PackedStack(NamedTuple, Generic[B]):
    """Matrices with the same packing. Each role is one block, or one block per matrix."""

    packing: Packing
    roles: Sequence[Blocks[B] | None]

    def matrices(self, count: int) -> list[PackedMatrix[B]]:
        values, scales, *others = (role and split_matrices(role, count) for role in self.roles)
        assert values and scales
        return [
            PackedMatrix(self.packing, values[i], scales[i], *(r[i] if r else None for r in others))
            for i in range(count)
        ]


class PackedKernels(Protocol[B]):
    """The result of `Device.quantized_kernels("packed")`. These dequantize weights on the fly."""

    keeps_dense_fp8: bool  # if False, only FP8 experts stay packed

    def weight(self, parts: Sequence[PackedMatrix[B]]) -> LinearWeight[B]: ...

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack[B], down: PackedStack[B]
    ) -> RoutedExperts[B]: ...


class PackedMethod(QuantMethod):
    """The base of the methods whose matrices can stay packed."""

    config: QuantConfig
    label: str  # the format's name in the log
    bits: int

    def lay_out(self, parameters: Sequence[Parameter], device: Device) -> list[Parameter]:
        kept = keep_packed(parameters) if device.quantized_kernels("packed") else {}
        return [role for weight in parameters for role in kept.get(weight.name, [weight])]

    def summarize(self, layout: Sequence[Parameter], *, required: bool) -> list[str]:
        kept, dtype, bits = self.count_quantized(layout), layout[0].dtype, self.bits
        widened = sum(any(piece.scale for piece in parameter.pieces) for parameter in layout)
        if required and not kept:
            raise LaunchError(
                f"--quantization {self.config.method} finds no matrix that can stay {bits}-bit. "
                f"Leave the flag out to dequantize to {dtype}."
            )
        return [
            f"{self.label}: {kept} matrices stay {bits}-bit, {widened} are dequantized to {dtype}"
        ]

    def count_quantized(self, layout: Sequence[Parameter]) -> int:
        """Count the quantized weights. A fused matrix counts once, and so do a layer's experts."""
        return len({_owner(parameter) for parameter in layout if parameter.packing})

    def linear_weight(self, weights: Weights, name: str) -> LinearWeight:
        if not (stacks := self._stacks(weights, name)):
            return super().linear_weight(weights, name)
        kernels: PackedKernels = weights.device.quantized_kernels("packed")
        return kernels.weight([stack.matrices(1)[0] for stack in stacks])

    def experts(self, weights: Weights, config: ExpertsConfig) -> RoutedExperts:
        if not (down := self._stacks(weights, "down")):
            return super().experts(weights, config)
        kernels: PackedKernels = weights.device.quantized_kernels("packed")
        return kernels.experts(config, self._stacks(weights, "gate_up")[0], down[0])

    def _stacks(self, weights: Weights, name: str) -> list[PackedStack]:
        stacks: list[PackedStack] = []
        while (part := f"{weights.prefix}{name}.{len(stacks)}") in self.packings:
            roles = [weights.tensors.get(part + role) for role in ROLES]
            stacks.append(PackedStack(self.packings[part], roles))
        return stacks


class FourBitMethod(PackedMethod):
    """The base of the methods that pack several values into each stored element."""

    bits = 4

    def plan(self, spec: ParameterSpec, stored: StoredTensors, dtype: str) -> list[Parameter]:
        for name in (part.name + end for part in spec.fused[:1] for end in _FUSED_SUFFIXES):
            if stored.has(name) and stored.take(name).dtype not in FLOATS:
                raise LaunchError(
                    f"{stored.where(name)} has a layer's quantized experts in one tensor, which is "
                    "not supported in 4 bits. Use a checkpoint that stores them one by one."
                )
        return super().plan(spec, stored, dtype)


def layout_of(piece: Piece) -> Layout:
    if piece.four_bit:
        return piece.four_bit.layout
    return "int8" if piece.source.dtype == "int8" else "fp8"


def packing_of(piece: Piece) -> Packing:
    assert piece.scale is not None
    (height, width), (left, right) = piece.shape, piece.spans[1]
    block_height, group_size = piece.scale.block
    skip = left % group_size
    if piece.four_bit and piece.four_bit.indices:
        skip = 0
    elif left // group_size == (right - 1) // group_size:
        group_size, skip = width, 0
    bias = piece.four_bit.zero_bias if piece.four_bit else 0
    block_height = min(block_height, height)
    return Packing(layout_of(piece), height, width, block_height, group_size, skip, bias)


def stored_pieces(piece: Piece) -> list[Piece | None]:
    """Return each role's block of the file, extended to whole words and whole scale blocks."""
    assert piece.scale is not None
    layout, (outputs, inputs) = layout_of(piece), piece.spans
    block_height, group_size = piece.scale.block
    zeros, indices = (
        (piece.four_bit.zeros, piece.four_bit.indices) if piece.four_bit else (None, None)
    )
    # With act-order, any input may be in any group.
    groups = _covering((0, indices.shape[0]) if indices else inputs, group_size)

    def block(source: Source, *spans: Span) -> Piece:
        return Piece(source, spans[::-1] if layout in INPUT_MAJOR else spans)

    scales = block(piece.scale.source, _covering(outputs, block_height), groups)
    return [
        block(piece.source, *map(_covering, piece.spans, PER_ELEMENT[layout])),
        replace(scales, ordered=piece.ordered) if piece.ordered else scales,
        block(zeros, _covering(outputs, WORD), groups) if zeros else None,
        Piece(indices, (inputs,), bound=groups[1]) if indices else None,
        piece.four_bit.global_scale if piece.four_bit else None,
    ]


def keep_packed(parameters: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    """Map each parameter that can stay packed to the parameters that will hold its roles."""
    kept = {weight.name: roles for weight in parameters if (roles := _packed_parameters(weight))}
    # One kernel runs all of a layer's experts, so gate_up and down must agree.
    experts = [parameter for parameter in parameters if parameter.kind == "experts"]
    unpacked = {_owner(parameter) for parameter in experts if parameter.name not in kept}
    for parameter in experts:
        if _owner(parameter) in unpacked:
            kept.pop(parameter.name, None)
    return kept


def stored_bytes(parameter: Parameter) -> int:
    """Return the packed size with scales and zero points, or the size in memory if unquantized."""
    if not all(piece.scale for piece in parameter.pieces):
        return parameter.nbytes
    return sum(role.nbytes for piece in parameter.pieces for role in stored_pieces(piece) if role)


def _packed_parameters(parameter: Parameter) -> list[Parameter]:
    pieces = parameter.pieces
    if parameter.kind not in MATRICES or not all(map(_is_packable, pieces)):
        return []
    packings, stored = list(map(packing_of, pieces)), list(map(stored_pieces, pieces))
    if len({indices is None for _, _, _, indices, _ in stored}) > 1:
        return []
    if parameter.kind == "linear":
        parts = [[roles] for roles in stored]
    elif len(set(packings)) == len({zeros is None for _, _, zeros, *_ in stored}) == 1:
        parts = [stored]
    else:
        return []
    packed = []
    for index, stack in enumerate(parts):
        for role, column in zip(ROLES, zip(*stack, strict=True), strict=True):
            if column[0] is not None:
                dtypes = {piece.source.dtype for piece in column}
                is_kept = len(dtypes) == 1 and "float64" not in dtypes and role != ".global_scale"
                dtype = dtypes.pop() if is_kept else "float32"
                name, packing = f"{parameter.name}.{index}{role}", None if role else packings[index]
                packed.append(
                    replace(parameter, name=name, dtype=dtype, pieces=column, packing=packing)
                )
    return packed


def _is_packable(piece: Piece) -> bool:
    """Return True if a piece is quantized, and its edges are aligned as the kernels need."""
    if piece.scale is None or piece.interleaved:
        return False
    (first, stop), (block_height, _) = piece.rows, piece.scale.block
    group_size, four_bit = packing_of(piece).group_size, piece.four_bit
    if (
        four_bit
        and four_bit.indices
        and four_bit.indices.shape[0] > _MAX_ACT_ORDER_GROUPS * group_size
    ):
        return False
    edges = [*piece.spans[1], group_size, *(piece.rows if four_bit and four_bit.zeros else ())]
    is_aligned = block_height == 1 or first % block_height == block_height % _CPU_LANES == 0
    in_one_block = first // block_height == (stop - 1) // block_height
    return (is_aligned or in_one_block) and not any(edge % WORD for edge in edges)


def _covering(span: Span, unit: int) -> Span:
    return span[0] // unit, -(-span[1] // unit)


def _owner(parameter: Parameter) -> str:
    """Return the name of the weight that has this part, or of the layer that has these experts."""
    return parameter.name.rpartition(".")[0]

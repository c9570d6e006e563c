"""Quantized matrices that stay in memory just as their files have them, so they can be mapped.

Part `i` of a weight becomes the parameter `NAME.i`, beside `NAME.i.scales` and perhaps `.zeros`
and `.indices`. Experts are all of one shape, so each of those four is a stack of them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from server.core.kernels import matrices
from server.layers.parameters import WORD, Layout, Packing, Parameter, Piece, Source, Span

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.config import ExpertsConfig
    from server.core.kernels import RoutedExperts
    from server.layers.linear import LinearWeight
    from server.layers.weights import Weights

INPUT_MAJOR = ("awq", "gptq")  # the layouts that are stored transposed
ROLES = ("", ".scales", ".zeros", ".indices")
# The outputs and the inputs in one stored element.
PER_ELEMENT: dict[Layout, tuple[int, int]] = {
    "awq": (WORD, 1),
    "gptq": (1, WORD),
    "w4a16": (1, WORD),
    "fp8": (1, 1),
}
_SCALES_APART = 16  # outputs that share a scale must be whole vectors of the CPU's kernels
_MOST_LISTED_GROUPS = 1024  # with act-order, those kernels keep a table of groups on the stack


class PackedMatrix(NamedTuple):
    packing: Packing
    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    indices: Tensor | None = None


class PackedStack(NamedTuple):
    """Matrices of one packing. Each role has them in turn: in one block, or in a block each."""

    packing: Packing
    roles: Sequence[Sequence[Tensor] | None]

    def matrices(self, count: int) -> list[PackedMatrix]:
        values, scales, *others = (blocks and matrices(blocks, count) for blocks in self.roles)
        assert values and scales
        return [
            PackedMatrix(self.packing, values[i], scales[i], *(r[i] if r else None for r in others))
            for i in range(count)
        ]


class PackedKernels(Protocol):
    """What a device gives for the method "packed". Activations are not quantized."""

    keeps_dense_fp8: bool  # otherwise only experts are worth keeping so

    def weight(self, parts: Sequence[PackedMatrix]) -> LinearWeight: ...

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> RoutedExperts: ...


def layout_of(piece: Piece) -> Layout:
    return piece.int4.layout if piece.int4 else "fp8"


def packing_of(piece: Piece) -> Packing:
    assert piece.scale is not None
    (height, width), (left, right) = piece.shape, piece.spans[1]
    tall, wide = piece.scale.block
    skip = left % wide
    if piece.int4 and piece.int4.indices:
        skip = 0
    elif left // wide == (right - 1) // wide:
        wide, skip = width, 0
    bias = piece.int4.zero_bias if piece.int4 else 0
    return Packing(layout_of(piece), height, width, min(tall, height), wide, skip, bias)


def stored_pieces(piece: Piece) -> list[Piece | None]:
    """What each role takes from the file. A word or a scale that is partly inside comes whole."""
    assert piece.scale is not None
    layout, (outputs, inputs), (tall, wide) = layout_of(piece), piece.spans, piece.scale.block
    zeros, indices = (piece.int4.zeros, piece.int4.indices) if piece.int4 else (None, None)
    # With act-order, any input may be in any group.
    groups = _covering((0, indices.shape[0]) if indices else inputs, wide)

    def block(source: Source, down: Span, across: Span) -> Piece:
        return Piece(source, (across, down) if layout in INPUT_MAJOR else (down, across))

    return [
        block(piece.source, *map(_covering, piece.spans, PER_ELEMENT[layout])),
        block(piece.scale.source, _covering(outputs, tall), groups),
        block(zeros, _covering(outputs, WORD), groups) if zeros else None,
        Piece(indices, (inputs,), bound=groups[1]) if indices else None,
    ]


def keep_packed(parameters: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    """For each that the kernels can read as it is stored, the parameters that hold it."""
    kept = {p.name: held for p in parameters if (held := _packed(p))}
    # A layer's experts go through one kernel or through the other.
    widened = {_owner(p) for p in parameters if p.kind == "experts" and p.name not in kept}
    for parameter in parameters:
        if parameter.kind == "experts" and _owner(parameter) in widened:
            kept.pop(parameter.name, None)
    return kept


def stored_bytes(parameter: Parameter) -> int:
    """With its scales and zero points, or in memory's type if it is not quantized."""
    if not all(piece.scale for piece in parameter.pieces):
        return parameter.nbytes
    return sum(role.nbytes for piece in parameter.pieces for role in stored_pieces(piece) if role)


def count_packed(layout: Sequence[Parameter]) -> int:
    """A fused matrix counts once, and so does a stack of experts."""
    return len({_owner(parameter) for parameter in layout if parameter.packing})


def packed_weight(weights: Weights, name: str) -> LinearWeight:
    kernels: PackedKernels = weights.device.quantized_kernels("packed")
    return kernels.weight([stack.matrices(1)[0] for stack in _stacks(weights, name)])


def packed_experts(weights: Weights, config: ExpertsConfig) -> RoutedExperts:
    kernels: PackedKernels = weights.device.quantized_kernels("packed")
    return kernels.experts(config, _stacks(weights, "gate_up")[0], _stacks(weights, "down")[0])


def _stacks(weights: Weights, name: str) -> list[PackedStack]:
    stacks: list[PackedStack] = []
    packings = weights.quantization.packings
    while (part := f"{weights.prefix}{name}.{len(stacks)}") in packings:
        stacks.append(PackedStack(packings[part], [weights.tensors.get(part + r) for r in ROLES]))
    return stacks


def _packed(parameter: Parameter) -> list[Parameter]:
    pieces = parameter.pieces
    if parameter.kind not in ("linear", "experts") or not all(map(_is_whole, pieces)):
        return []
    packings, stored = list(map(packing_of, pieces)), list(map(stored_pieces, pieces))
    if len({indices is None for *_, indices in stored}) > 1:
        return []
    if parameter.kind == "linear":
        parts = [[each] for each in stored]
    elif len(set(packings)) == len({zeros is None for _, _, zeros, _ in stored}) == 1:
        parts = [stored]
    else:
        return []
    held = []
    for index, stack in enumerate(parts):
        for role, column in zip(ROLES, zip(*stack, strict=True), strict=True):
            if column[0] is not None:
                dtypes = {piece.source.dtype for piece in column}
                dtype = dtypes.pop() if len(dtypes) == 1 and "float64" not in dtypes else "float32"
                name, packing = f"{parameter.name}.{index}{role}", None if role else packings[index]
                held.append(
                    replace(parameter, name=name, dtype=dtype, pieces=column, packing=packing)
                )
    return held


def _is_whole(piece: Piece) -> bool:
    """Whether it is quantized, and begins and ends where the kernels can."""
    if piece.scale is None or piece.interleaved:
        return False
    (top, bottom), (tall, _), packing = piece.rows, piece.scale.block, packing_of(piece)
    edges = [*piece.spans[1], packing.group_size]
    if piece.int4:
        edges += [top, bottom] if piece.int4.zeros else []
        if (
            piece.int4.indices
            and piece.int4.indices.shape[0] > _MOST_LISTED_GROUPS * packing.group_size
        ):
            return False
    is_aligned = tall == 1 or top % tall == tall % _SCALES_APART == 0
    return (is_aligned or top // tall == (bottom - 1) // tall) and not any(e % WORD for e in edges)


def _covering(span: Span, unit: int) -> Span:
    return span[0] // unit, -(-span[1] // unit)


def _owner(parameter: Parameter) -> str:
    """The weight that has this part, or the layer that has these experts."""
    return parameter.name.rpartition(".")[0]

"""Parameters as a model declares them (`ParameterSpec`) and as a load plan fills them.

The planner matches each spec's `Part`s to tensors in the files (`Source`), which gives a
`Parameter` made of `Piece`s. The ranks then read those pieces.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from server.core.buffer import ITEMSIZE, Shape, extent

# "experts" is a stack of matrices, of which a step reads only a few.
Kind = Literal["linear", "experts", "embedding", "vector"]
MATRICES = ("linear", "experts")  # the kinds that kernels accept as several blocks
Span = tuple[int, int]  # start, stop
# How a file arranges a quantized matrix.
Layout = Literal["awq", "gptq", "w4a16", "fp8", "int8", "nvfp4"]
WORD = 8  # 4-bit values in an int32


class Part(NamedTuple):
    """A tensor that the checkpoint should have, and one rank's shard of it."""

    name: str  # transformers' name, without the `model.` prefix
    shape: tuple[int, ...]
    split: tuple[int, Span] | None = None  # the sharded dimension, and this rank's range of it
    rotary: bool = False  # its rows are heads that RoPE rotates
    # For a 3D stack of matrices: the rows to take when it is viewed as one tall matrix.
    rows: Span | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        spans = [self.rows, (0, self.shape[2])] if self.rows else [(0, n) for n in self.shape]
        if self.split is not None:
            spans[self.split[0]] = self.split[1]
        return tuple(spans)


class ParameterSpec(NamedTuple):
    name: str
    kind: Kind
    parts: tuple[Part, ...]  # stacked along the first dimension
    fused: tuple[Part, ...] = ()  # the alternative, for a checkpoint that stores one fused tensor
    dtype: str | None = None  # the dtype in memory, if it differs from the model's

    def under(self, prefix: str) -> "ParameterSpec":
        parts = tuple(Part(prefix + part.name, *part[1:]) for part in self.parts)
        fused = tuple(Part(prefix + part.name, *part[1:]) for part in self.fused)
        return ParameterSpec(prefix + self.name, self.kind, parts, fused, self.dtype)


def norm_spec(name: str, stored: str, size: int) -> ParameterSpec:
    return ParameterSpec(f"{name}.weight", "vector", (Part(f"{stored}.weight", (size,)),))


def linear_spec(name: str, *parts: Part, bias: bool) -> Iterator[ParameterSpec]:
    """Yield a linear layer's weight and bias. The bias is sharded like the weight's rows."""
    weights = tuple(part._replace(name=f"{part.name}.weight") for part in parts)
    yield ParameterSpec(f"{name}.weight", "linear", weights)
    if bias:
        biases = tuple(
            Part(f"{part.name}.bias", part.shape[:1], (0, part.spans[0]), part.rotary)
            for part in parts
        )
        yield ParameterSpec(f"{name}.bias", "vector", biases)


class Source(Struct, frozen=True, array_like=True):
    """A tensor in a file. A scalar is described as a vector of one element."""

    name: str  # as in the file, with any prefixes
    file: int  # index into the plan's files; negative for dummy weights and a trainer's
    dtype: str
    shape: tuple[int, ...]
    offset: int
    stride: tuple[int, ...]
    start: int = 0  # for a view of part of the tensor: the elements before the view's first

    def byte_span(self, rows: Span) -> Span:
        """Return the range of file bytes that holds these rows."""
        step, itemsize = self.stride[0], ITEMSIZE[self.dtype]
        stop = (rows[1] - 1) * step + _row_extent(self.shape, self.stride)
        origin = self.offset + self.start * itemsize
        return origin + rows[0] * step * itemsize, origin + stop * itemsize


@lru_cache(256)  # A mixture of experts has thousands of tensors, but only a few shapes.
def _row_extent(shape: Shape, stride: Shape) -> int:
    return extent(shape[1:], stride[1:])


class Scale(Struct, frozen=True, array_like=True):
    """Loading multiplies element (r, c) by `source[r // block[0], c // block[1]]`."""

    source: Source
    block: tuple[int, ...]


class FourBit(Struct, frozen=True, array_like=True):
    """Marks a source as packed 4-bit values: integers less their group's zero point, or floats."""

    layout: Layout
    zeros: Source | None = None  # None if every integer's zero point is 8
    indices: Source | None = None  # g_idx: each input's group, with act-order
    zero_bias: int = 0  # added to each stored zero point
    global_scale: "Piece | None" = None  # one more factor, for the whole matrix


class OrderedIndices(Struct, frozen=True, array_like=True):
    """A g_idx that the plan leaves out of the model, on the assumption that it is in order."""

    source: Source
    group_size: int

    @property
    def byte_span(self) -> Span:
        return self.source.byte_span((0, self.source.shape[0]))

    def accepts(self, content: bytes) -> bool:
        """Return True if the tensor's bytes put consecutive inputs in each group."""
        (width,), itemsize = self.source.shape, ITEMSIZE[self.source.dtype]
        return content in _ordered_contents(width, self.group_size, itemsize)


@lru_cache(64)
def _ordered_contents(width: int, group_size: int, itemsize: int) -> tuple[bytes, ...]:
    """Return the indices in order, and the two placeholders for no order: all 0, and all -1."""
    groups = range(-(-width // group_size))
    ordered = b"".join(group.to_bytes(itemsize, "little") * group_size for group in groups)
    size = width * itemsize
    return ordered[:size], bytes(size), b"\xff" * size


class Packing(Struct, frozen=True, array_like=True):
    """What a kernel needs to know about a matrix that stays quantized, apart from its tensors."""

    layout: Layout
    height: int  # outputs
    width: int  # inputs
    block_height: int  # outputs that share a scale
    group_size: int  # inputs that share a scale
    skip: int = 0  # inputs of the first group that belong to another rank
    zero_bias: int = 0


class Piece(Struct, frozen=True, array_like=True):
    """A block of a stored tensor, and how to convert it while loading."""

    source: Source
    spans: tuple[Span, ...]  # one for each dimension
    scale: Scale | None = None
    # The head size, if the rows of each head are stored as RoPE pairs (0, d/2, 1, d/2 + 1, ...).
    interleaved: int = 0
    four_bit: FourBit | None = None  # if set, `spans` are (outputs, inputs) whatever the layout
    bound: int = 0  # for group indices: every value must be below this
    ordered: OrderedIndices | None = None  # checked whenever this piece is read
    reciprocal: bool = False  # for a float32 scale: loading takes one over the stored value

    @property
    def rows(self) -> Span:
        return self.spans[0]

    @property
    def height(self) -> int:
        start, stop = self.spans[0]
        return stop - start

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([stop - start for start, stop in self.spans])

    def part(self, rows: Span) -> "Piece":
        """Return some of the rows, counted from the piece's first."""
        first = self.spans[0][0]
        return replace(self, spans=((first + rows[0], first + rows[1]), *self.spans[1:]))

    @property
    def nbytes(self) -> int:
        """Return the size in the file, without scales."""
        count = prod(self.shape)
        return count // 2 if self.four_bit else count * ITEMSIZE[self.source.dtype]

    @property
    def sources(self) -> list[Source]:
        """Return every tensor that is read to load this piece."""
        extras: tuple[Source | None, ...] = ()
        if four_bit := self.four_bit:
            global_scale = four_bit.global_scale.source if four_bit.global_scale else None
            extras = four_bit.zeros, four_bit.indices, global_scale
        scales = self.scale.source if self.scale else None
        ordered = self.ordered.source if self.ordered else None
        return [source for source in (scales, *extras, ordered, self.source) if source]


class Parameter(Struct, frozen=True, array_like=True):
    name: str
    kind: Kind
    dtype: str  # in memory, whatever the files hold
    pieces: tuple[Piece, ...]  # stacked along the first dimension
    packing: Packing | None = None  # set if the pieces stay quantized, in their file's layout

    @property
    def shape(self) -> tuple[int, ...]:
        height = sum(piece.height for piece in self.pieces)
        return (height, *self.pieces[0].shape[1:])

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

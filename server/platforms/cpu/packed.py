"""Matmuls by 4-bit and 8-bit weights, implemented by `csrc/packed.c`."""

from array import array
from collections.abc import Sequence
from itertools import chain
from math import gcd

from server.core.buffer import Buffer
from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.linear import LinearWeight
from server.layers.quantization.packed import INPUT_MAJOR, ROLES, PackedMatrix, PackedStack
from server.platforms.cpu.buffer import dtype_code
from server.platforms.cpu.experts import NativeExperts
from server.platforms.cpu.stream import AddressTable, Argument, Stream

_LAYOUTS = ("awq", "gptq", "w4a16", "fp8", "int8", "nvfp4")  # `enum layout`
_MAX_K_BLOCK = 128
_BLOCK_SCALE_BYTES = 8  # sizeof(struct block_scale)
_MAX_TILE = 128  # the largest TILE_OUTPUTS of any instruction set
_FEW_ROWS = 8
_K_SPLIT = 512  # inputs: enough for a long run of memory, and few enough for several per matrix


class NativePackedKernels:
    keeps_dense_fp8 = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def weight(self, parts: Sequence[PackedMatrix]) -> LinearWeight:
        return _NativePackedWeight(self._stream, parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> RoutedExperts:
        return _NativePackedExperts(self._stream, config, gate_up, down)


class _PackedTable(AddressTable):
    """An array of `struct packed`."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.tensors = tuple(t for matrix in matrices for t in matrix[1:] if t is not None)
        assert all(tensor.is_contiguous() for tensor in self.tensors)
        self._k_block = min(map(_k_block, matrices))
        structs = [_struct_fields(matrix, self._k_block) for matrix in matrices]
        self._struct_size = len(structs[0])
        self._table = array("q", chain.from_iterable(structs)).tobytes()
        self._uses_digits = matrices[0].packing.layout != "fp8" and matrices[0].indices is None
        self.count, self.height = len(matrices), matrices[0].packing.height

    def addresses(self) -> list[int]:
        fields = super().addresses()
        return [at for role in range(len(ROLES)) for at in fields[role :: self._struct_size] if at]

    def inputs(self, stream: Stream, x: Buffer, rows: int) -> tuple[Argument, ...]:
        """Return the arguments `x, x_dtype, x_digits`. With VNNI, first quantize x to digits."""
        if not self._uses_digits or stream.library.instruction_set != "avx512_bf16":
            return x, dtype_code(x), 0
        dtype, width, k_block = dtype_code(x), x.shape[1], self._k_block
        digits = 3 if x.dtype == "float32" else 2
        block_bytes = digits * k_block + _BLOCK_SCALE_BYTES
        out = stream.empty(len(x), width // k_block, block_bytes, dtype="int8")
        stream.launch("split_digits", rows, out, x, dtype, width, k_block, digits, len(x) // rows)
        return out, dtype, digits


class _NativePackedWeight:
    def __init__(self, stream: Stream, parts: Sequence[PackedMatrix]) -> None:
        self._stream, self.parts = stream, _PackedTable(parts)
        self._height = sum(part.packing.height for part in parts)
        self._k_splits = -(-parts[0].packing.width // _k_split(parts[0]))

    def matmul(self, x: Buffer, bias: Buffer | None) -> Buffer:
        stream, rows, count = self._stream, len(x), self.parts.count
        y, partials = stream.empty(rows, self._height), None
        if self._k_splits > 1:  # also for a large batch, because its graph serves small ones too
            padded = self._height + count * _MAX_TILE
            partials = stream.empty(self._k_splits * min(rows, _FEW_ROWS), padded)
        typed_bias = (None, None) if bias is None else (bias, dtype_code(bias))
        inputs = self.parts.inputs(stream, x, rows)
        arguments = y, *inputs, self.parts, count, *typed_bias, partials
        stream.launch("packed_matmul", rows, *arguments)
        if partials is not None or bias is not None:
            stream.launch("packed_merge", rows, *arguments)
        return y


class _NativePackedExperts(NativeExperts):
    def __init__(
        self, stream: Stream, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> None:
        self._stream, self._config = stream, config
        self.gate_up = _PackedTable(gate_up.matrices(2 * config.count))
        self.down = _PackedTable(down.matrices(config.count))

    def _multiply(self, routing: tuple[Argument, ...], x: Buffer, table: AddressTable) -> Buffer:
        assert isinstance(table, _PackedTable)
        parts, rows = table.count // self._config.count, len(x) // self._config.top_k
        out = self._stream.empty(len(x), parts * table.height)
        inputs = table.inputs(self._stream, x, rows)
        self._stream.launch("packed_experts", rows, *routing, out, *inputs, table, parts)
        return out


def _k_split(matrix: PackedMatrix) -> int:
    is_split = matrix.packing.layout in INPUT_MAJOR and matrix.indices is None
    return _K_SPLIT if is_split else matrix.packing.width


def _k_block(matrix: PackedMatrix) -> int:
    group_size = matrix.packing.group_size if matrix.indices is None else 0
    return gcd(_MAX_K_BLOCK, matrix.packing.width, matrix.packing.skip, group_size)


def _struct_fields(matrix: PackedMatrix, k_block: int) -> list[int]:
    packing, scales = matrix.packing, matrix.scales
    groups = scales.shape[0 if packing.layout in INPUT_MAJOR else 1]
    return [
        *(0 if tensor is None else tensor.data_ptr() for tensor in matrix[1:]),
        *(_LAYOUTS.index(packing.layout), packing.height, packing.width, dtype_code(scales)),
        *(groups, packing.group_size, packing.skip, packing.block_height, packing.zero_bias),
        *(k_block, _k_split(matrix)),
    ]

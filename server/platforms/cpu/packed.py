"""4-bit and FP8 weights through the kernels of `csrc/packed.c`."""

from collections.abc import Sequence
from math import gcd

import numpy as np
import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.linear import LinearWeight
from server.layers.quantization.packed import INPUT_MAJOR, PackedMatrix, PackedStack
from server.platforms.cpu.experts import NativeExperts
from server.platforms.cpu.kernels import DTYPES
from server.platforms.cpu.stream import AddressTable, Argument, Stream

_LAYOUTS = ("awq", "gptq", "w4a16", "fp8")  # `enum layout`
_MAX_CHUNK = 128
_CHUNK_SCALE = 8  # the bytes of `struct chunk_scale`
_MAX_TILE = 128  # outputs
_FEW_ROWS = 8
_SPAN = 512  # inputs: a long run of memory, and yet several for each matrix


class NativePackedKernels:
    keeps_dense_fp8 = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def weight(self, parts: Sequence[PackedMatrix]) -> LinearWeight:
        return _Weight(self._stream, parts)

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> RoutedExperts:
        return _Experts(self._stream, config, gate_up, down)


class _Table(AddressTable):
    """An array of `struct packed`."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.tensors = tuple(t for matrix in matrices for t in matrix[1:] if t is not None)
        assert all(tensor.is_contiguous() for tensor in self.tensors)
        self._chunk = min(map(_chunk, matrices))
        self._table = np.array([_fields(matrix, self._chunk) for matrix in matrices], np.int64)
        self._takes_digits = matrices[0].packing.layout != "fp8" and matrices[0].indices is None
        self.count, self.height = len(matrices), matrices[0].packing.height

    def addresses(self) -> list[int]:
        return [address for address in self._table[:, :4].ravel().tolist() if address]

    def inputs(self, stream: Stream, x: Tensor, rows: int) -> tuple[Argument, ...]:
        """x as the kernels multiply by it, its type, and its digits if it is made integers."""
        if not self._takes_digits or stream.library.instruction_set != "avx512_bf16":
            return x, DTYPES[x.dtype], 0
        dtype, width, chunk = DTYPES[x.dtype], x.shape[1], self._chunk
        digits = 3 if x.dtype == torch.float32 else 2
        out = stream.empty(len(x), width // chunk, digits * chunk + _CHUNK_SCALE, dtype=torch.int8)
        stream.launch("split_digits", rows, out, x, dtype, width, chunk, digits, len(x) // rows)
        return out, dtype, digits


class _Weight:
    def __init__(self, stream: Stream, parts: Sequence[PackedMatrix]) -> None:
        self._stream, self.parts = stream, _Table(parts)
        self._height = sum(part.packing.height for part in parts)
        self._spans = -(-parts[0].packing.width // _span(parts[0]))

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        stream, rows, count = self._stream, len(x), self.parts.count
        y, partials = stream.empty(rows, self._height), None
        if self._spans > 1:  # even for many rows, since their graph also serves a few
            padded = self._height + count * _MAX_TILE
            partials = stream.empty(self._spans * min(rows, _FEW_ROWS), padded)
        typed_bias = (None, None) if bias is None else (bias, DTYPES[bias.dtype])
        arguments = (
            y,
            *self.parts.inputs(stream, x, rows),
            self.parts,
            count,
            *typed_bias,
            partials,
        )
        stream.launch("packed_matmul", rows, *arguments)
        if partials is not None or bias is not None:
            stream.launch("packed_merge", rows, *arguments)
        return y


class _Experts(NativeExperts):
    def __init__(
        self, stream: Stream, config: ExpertsConfig, gate_up: PackedStack, down: PackedStack
    ) -> None:
        self._stream, self._config = stream, config
        self.gate_up = _Table(gate_up.matrices(2 * config.count))
        self.down = _Table(down.matrices(config.count))

    def _multiply(self, routing: tuple[Argument, ...], x: Tensor, table: AddressTable) -> Tensor:
        assert isinstance(table, _Table)
        parts, rows = table.count // self._config.count, len(x) // self._config.top_k
        out = self._stream.empty(len(x), parts * table.height)
        inputs = table.inputs(self._stream, x, rows)
        self._stream.launch("packed_experts", rows, *routing, out, *inputs, table, parts)
        return out


def _span(matrix: PackedMatrix) -> int:
    is_cut = matrix.packing.layout in INPUT_MAJOR and matrix.indices is None
    return _SPAN if is_cut else matrix.packing.width


def _chunk(matrix: PackedMatrix) -> int:
    p = matrix.packing
    return gcd(_MAX_CHUNK, p.width, p.skip, p.group_size if matrix.indices is None else 0)


def _fields(matrix: PackedMatrix, chunk: int) -> list[int]:
    p, scales = matrix.packing, matrix.scales
    groups = scales.shape[0 if p.layout in INPUT_MAJOR else 1]
    return [
        *(0 if tensor is None else tensor.data_ptr() for tensor in matrix[1:]),
        *(_LAYOUTS.index(p.layout), p.height, p.width, DTYPES[scales.dtype], groups, p.group_size),
        *(p.skip, p.block_height, p.zero_bias, chunk, _span(matrix)),
    ]

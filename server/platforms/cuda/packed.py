"""Multiplies by 4-bit and 8-bit weights that stay in their files' layouts, with Triton kernels.

A step with few tokens waits on memory, so its kernel reads the packed weights directly. A larger
step dequantizes each matrix into scratch memory, and cuBLAS multiplies by that.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import RoutedExperts
from server.layers.quantization.packed import INPUT_MAJOR, SCRATCH_BYTES, PackedMatrix, PackedStack
from server.platforms.cuda.kernels import FP8_CAPABILITY, ROW_RANGES, cdiv, next_power_of_2
from server.platforms.cuda.kernels import packed as kernels
from server.platforms.cuda.kernels.experts import Routing, TritonExperts
from server.platforms.cuda.kernels.fused import silu_mul


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # at most; a smaller group makes it smaller
    warps: int
    stages: int
    programs: int = 0  # the inputs are split until a launch has about this many


# By the kind of matrix (see `kernels/unpack.py` for "regular") and the most tokens in the step.
TILES = {
    ("4-bit", 16): Tile(16, 128, 128, 8, 4, 400),
    ("4-bit", 64): Tile(64, 128, 128, 8, 3, 140),
    ("4-bit", 256): Tile(128, 128, 64, 8, 3, 140),
    ("8-bit", 16): Tile(16, 64, 128, 4, 4, 400),
    ("8-bit", 64): Tile(64, 64, 128, 4, 3, 260),
    ("8-bit", 256): Tile(64, 64, 128, 4, 3, 260),
    ("nvfp4", 16): Tile(16, 64, 128, 4, 4, 400),
    ("nvfp4", 64): Tile(64, 64, 64, 4, 3, 260),
    ("nvfp4", 256): Tile(64, 64, 64, 4, 3, 260),
    ("irregular", 16): Tile(16, 64, 32, 4, 2, 1000),
    ("irregular", 64): Tile(64, 64, 32, 4, 2, 500),
    ("irregular", 256): Tile(64, 64, 32, 4, 2, 500),
}
EXPERT_TILES = {
    ("regular", "decode"): Tile(16, 64, 128, 4, 4),
    ("regular", "prefill"): Tile(64, 128, 128, 8, 3),
    ("irregular", "decode"): Tile(16, 64, 32, 4, 2),
    ("irregular", "prefill"): Tile(64, 64, 32, 4, 2),
}
DEQUANTIZE_TILES = {"regular": Tile(0, 128, 64, 4, 1), "irregular": Tile(0, 64, 32, 4, 1)}

_KINDS = {"fp8": "8-bit", "int8": "8-bit", "nvfp4": "nvfp4"}
_FLOAT32_TILE = Tile(16, 32, 32, 4, 2, 1000)  # a larger one spills registers
_MAX_PARTS = 3
_MAX_SPLITS = 16
_SUM_BLOCK = 128
_MAX_NVFP4_INPUTS = 128
_MIN_INPUTS = 32  # in a tile of a regular matrix


class TritonPackedKernels:
    keeps_dense_fp8 = True

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability

    def weight(self, parts: Sequence[PackedMatrix[Tensor]]) -> "PackedWeight":
        return PackedWeight([self._readable(part) for part in parts])

    def experts(
        self, config: ExpertsConfig, gate_up: PackedStack[Tensor], down: PackedStack[Tensor]
    ) -> RoutedExperts[Tensor]:
        first, second = (self._readable(stack.matrices(1)[0]) for stack in (gate_up, down))
        return TritonExperts(config, _PackedMlps(config.count, first, second))

    def _readable(self, matrix: PackedMatrix[Tensor]) -> PackedMatrix[Tensor]:
        """View FP8 as bytes if the GPU cannot convert it."""
        if matrix.packing.layout == "fp8" and self._capability < FP8_CAPABILITY:
            return matrix._replace(values=matrix.values.view(torch.uint8))
        if matrix.packing.layout == "nvfp4" and self._capability < FP8_CAPABILITY:
            return matrix._replace(scales=matrix.scales.view(torch.uint8))
        return matrix


class PackedWeight:
    def __init__(self, parts: Sequence[PackedMatrix[Tensor]]) -> None:
        runs = [[parts[0]]]
        for part in parts[1:]:
            if len(runs[-1]) < _MAX_PARTS and _can_share_launch(runs[-1][0], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        self.launches = [_FusedMatrices(run) for run in runs]
        self._heights = [launch.height for launch in self.launches]
        self._height = sum(self._heights)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x, tokens = x.contiguous(), x.shape[0]
        y = x.new_empty((tokens, self._height))
        outputs = y.split(self._heights, 1) if len(self._heights) > 1 else (y,)
        for launch, out in zip(self.launches, outputs, strict=True):
            if tokens > ROW_RANGES[-1]:
                launch.dequantize_and_multiply(x, out)
            else:
                launch.multiply(x, out, self._height)
        return y if bias is None else y.add_(bias)


class _FusedMatrices:
    """Up to three matrices that one launch takes together."""

    def __init__(self, parts: Sequence[PackedMatrix[Tensor]]) -> None:
        self._format = _Format(parts, 1)
        self._heights = [part.packing.height for part in parts]
        self.height = sum(self._heights)
        self.arguments: list[Any] = []
        for index, height in enumerate(self._heights + [0] * (_MAX_PARTS - len(parts))):
            self.arguments += *parts[index if height else 0][1:], height
        self.arguments += self._format.sizes
        self._plans: dict[tuple[int, torch.dtype], tuple[int, int, int, dict[str, Any]]] = {}

    def multiply(self, x: Tensor, out: Tensor, out_width: int) -> None:
        tokens, height = x.shape[0], self.height
        key = ROW_RANGES[bisect_left(ROW_RANGES, tokens)], x.dtype
        if key not in self._plans:
            self._plans[key] = self._plan(*key)
        tiles, splits, split_tiles, constants = self._plans[key]
        partial = x.new_empty((splits if splits > 1 else 0, tokens, height), dtype=torch.float32)
        kernels.packed_matmul_kernel[tiles, cdiv(tokens, constants["BLOCK_M"]), splits](
            x, out, partial, tokens, out_width, split_tiles, *self.arguments, **constants
        )
        if splits > 1:
            kernels.sum_splits_kernel[cdiv(height, _SUM_BLOCK), tokens](
                partial, out, splits, height, out_width,
                BLOCK_S=_MAX_SPLITS, BLOCK_N=_SUM_BLOCK, num_warps=4,
            )  # fmt: skip

    def _plan(self, tokens: int, dtype: torch.dtype) -> tuple[int, int, int, dict[str, Any]]:
        """Return the output tiles, the splits, each split's input tiles, and the constants."""
        kind = _KINDS.get(self._format.layout, "4-bit")
        kind = kind if self._format.is_regular(dtype) else "irregular"
        tile = _FLOAT32_TILE if dtype == torch.float32 else TILES[kind, tokens]
        constants = self._format.constants(tile, dtype) | {"BLOCK_M": tile.rows}
        tiles = sum(cdiv(height, tile.outputs) for height in self._heights)
        wanted = min(max(tile.programs // (tiles * cdiv(tokens, tile.rows)), 1), _MAX_SPLITS)
        input_tiles = cdiv(self._format.width, constants["BLOCK_K"])
        split_tiles = cdiv(input_tiles, wanted)
        return tiles, cdiv(input_tiles, split_tiles), split_tiles, constants

    def dequantize_and_multiply(self, x: Tensor, out: Tensor) -> None:
        """Dequantize as many outputs at a time as `SCRATCH_BYTES` can hold."""
        form, width = self._format, self._format.width
        tile = DEQUANTIZE_TILES["regular" if form.is_regular(x.dtype) else "irregular"]
        constants, first_column = form.constants(tile, x.dtype), 0
        starts = [0, *accumulate(cdiv(height, tile.outputs) for height in self._heights)]
        step = max(SCRATCH_BYTES // (tile.outputs * width * x.itemsize), 1)
        for first in range(0, starts[-1], step):
            stop = min(first + step, starts[-1])
            stop_column = sum(
                min(max(stop - start, 0) * tile.outputs, height)
                for start, height in zip(starts, self._heights, strict=False)
            )
            height = stop_column - first_column
            strides = (height, 1) if form.layout in INPUT_MAJOR else (1, width)
            weights = x.new_empty_strided((width, height), strides)
            kernels.dequantize_kernel[stop - first, cdiv(width, constants["BLOCK_K"])](
                weights, first, height, *self.arguments, **constants
            )
            columns = out if height == self.height else out[:, first_column:stop_column]
            torch.mm(x, weights, out=columns)
            first_column = stop_column
            del weights  # so that the next outputs reuse its memory


class _PackedMlps:
    """The `ExpertMlps` of quantized experts."""

    def __init__(
        self, count: int, gate_up: PackedMatrix[Tensor], down: PackedMatrix[Tensor]
    ) -> None:
        self.gate_up, self.down = _ExpertStack(gate_up, count, 2), _ExpertStack(down, count, 1)

    def scratch_words(self, choices: int) -> int:
        return 0  # `silu_mul` takes and returns whole tensors

    def run(self, x: Tensor, routing: Routing) -> tuple[Tensor, int]:
        return self.down.matmul(silu_mul(self.gate_up.matmul(x, routing)), routing), 0

    def multiply(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        return (self.gate_up if name == "gate_up" else self.down).matmul(x, routing)


class _ExpertStack:
    """`parts` matrices for each expert in turn: gate and up, or down."""

    def __init__(self, stack: PackedMatrix[Tensor], experts: int, parts: int) -> None:
        self._format = _Format([stack], experts * parts)
        self._experts, self._parts, self._height = experts, parts, stack.packing.height
        self.arguments = [*stack[1:], self._height, *self._format.sizes]

    def matmul(self, x: Tensor, routing: Routing) -> Tensor:
        form, experts, (table, tokens, choices, _) = self._format, self._experts, routing
        kind = "regular" if form.is_regular(x.dtype) else "irregular"
        tile = _FLOAT32_TILE if x.dtype == torch.float32 else EXPERT_TILES[kind, routing.phase]
        out = x.new_empty((choices, self._parts * self._height))
        grid = cdiv(self._height, tile.outputs), self._parts, routing.tiles(experts, tile.rows)
        kernels.packed_experts_kernel[grid](
            x, out, table, tokens, choices // x.shape[0], *self.arguments, EXPERTS=experts,
            BLOCK_E=next_power_of_2(experts), BLOCK_M=tile.rows, **form.constants(tile, x.dtype),
        )  # fmt: skip
        return out


class _Format:
    """What the matrices of one launch have in common. Each of `parts` stacks `count` of them."""

    def __init__(self, parts: Sequence[PackedMatrix[Tensor]], count: int) -> None:
        packing, _, scales, zeros, indices, _ = parts[0]
        self.layout, self.width = packing.layout, packing.width
        groups = scales.shape[0] // count if self.layout in INPUT_MAJOR else scales.shape[1]
        block_height = max(part.packing.block_height for part in parts)
        size, shift = packing.group_size, (packing.group_size - 1).bit_length()
        self.sizes = self.width, groups, size, shift, packing.skip, block_height
        self._zero_bias = 0 if zeros is None else packing.zero_bias
        # The most inputs that a tile can have without crossing the edge of a group.
        self._inputs = gcd(self.width, 1 << shift, packing.skip)
        if self.layout == "nvfp4":  # its tiles span several whole groups instead
            self._inputs = 0 if packing.skip else gcd(self.width, _MAX_NVFP4_INPUTS)
        self._is_regular = (
            indices is None
            and (groups == 1 or size == 1 << shift)
            and self._inputs >= _MIN_INPUTS
            and not any(part.packing.height % 32 for part in parts)
        )

    def is_regular(self, dtype: torch.dtype) -> bool:
        return self._is_regular and dtype != torch.float32

    def constants(self, tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
        is_regular = self.is_regular(dtype)
        return {
            "LAYOUT": self.layout,
            "ZERO_BIAS": self._zero_bias,
            "REGULAR": is_regular,
            "BLOCK_N": tile.outputs,
            "BLOCK_K": min(tile.inputs, self._inputs) if is_regular else tile.inputs,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }


def _can_share_launch(first: PackedMatrix[Tensor], second: PackedMatrix[Tensor]) -> bool:
    def traits(matrix: PackedMatrix[Tensor]) -> tuple[object, ...]:
        packing = matrix.packing
        # With one scale for the whole matrix, the block's height is the matrix's.
        block_height = packing.block_height if packing.block_height < packing.height else None
        dtypes = [None if role is None else role.dtype for role in matrix[1:]]
        return packing.group_size, packing.skip, packing.zero_bias, block_height, dtypes

    return traits(first) == traits(second)

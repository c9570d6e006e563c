"""A mixture of experts with no read-back: route, group by expert, multiply, and combine.

Each of T tokens makes K choices among E experts, and choice `t * K + k` is one row of the results.
A token's choices are distinct even if its logits are NaN, so no expert has more than T rows.

Allocations are most of a step's time on the host, so a layer has one int32 table of scratch memory.
In order, it has each expert's number of choices [E], each expert's choices [E, T], each choice's
expert [T, K], the bits of each choice's float32 weight [T, K], and then room for the matmuls.
"""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.core.config import ExpertsConfig
from server.core.kernels import ExpertsLora
from server.platforms.cuda.kernels import ROW_RANGES, cdiv, next_power_of_2
from server.platforms.cuda.kernels.fused import silu_mul
from server.platforms.cuda.launch import kernel
from server.platforms.device import import_optional


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# A tile of gate_up has as many outputs of the gate again.
TILES = {
    ("gate_up", "decode"): Tile(16, 32, 128, 4, 4),
    ("down", "decode"): Tile(16, 64, 128, 4, 4),
    ("gate_up", "prefill"): Tile(128, 64, 64, 8, 3),
    ("down", "prefill"): Tile(128, 128, 64, 8, 3),
}
_FLOAT32_TILE = Tile(16, 32, 32, 4, 2)
_GROUP_BLOCK = 1024
_COMBINE_BLOCK = 1024


class Routing(NamedTuple):
    table: Tensor
    tokens: int
    choices: int  # T * K
    free: int  # the offset of the room for the matmuls

    @property
    def phase(self) -> str:
        """Name the tiles to use. With "decode", an expert has few rows."""
        return "decode" if self.tokens <= ROW_RANGES[-1] else "prefill"

    def tiles(self, experts: int, rows: int) -> int:
        """Return the most row tiles that any routing needs. Each expert's last may be partial."""
        return min(self.choices, self.choices // rows + experts)


class ExpertMlps(Protocol):
    def scratch_words(self, choices: int) -> int:
        """Return how much room `run` needs in the table."""

    def run(self, x: Tensor, routing: Routing) -> tuple[Tensor, int]:
        """Run each choice's expert on its row of `x`. Return the results' tensor and offset."""

    def multiply(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        """Multiply by "gate_up" or "down" alone. The next call may overwrite the result."""


class TritonExperts:
    def __init__(self, config: ExpertsConfig, mlps: ExpertMlps) -> None:
        self._config, self.mlps = config, mlps
        self._blocks = next_power_of_2(config.count), next_power_of_2(config.top_k)

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        shared: Tensor | None,
        lora: ExpertsLora[Tensor] | None = None,
    ) -> Tensor:
        count, top_k, (block_e, block_k) = self._config.count, self._config.top_k, self._blocks
        (tokens, hidden), logits = x.shape, logits.contiguous()
        free = _align(count + (count + 2 * top_k) * tokens)
        table = x.new_empty(free + self.mlps.scratch_words(tokens * top_k), dtype=torch.int32)
        _route_kernel[(tokens,)](
            logits, table, tokens, EXPERTS=count, WIDTH=logits.shape[1], TOP_K=top_k,
            RENORMALIZE=self._config.normalizes, BLOCK_E=block_e, BLOCK_K=block_k, num_warps=1,
        )  # fmt: skip
        _group_kernel[(count,)](
            table, tokens, EXPERTS=count, TOP_K=top_k, BLOCK=_GROUP_BLOCK, num_warps=4
        )
        x, routing = x.contiguous(), Routing(table, tokens, tokens * top_k, free)
        results = self.mlps.run(x, routing) if lora is None else self._run_adapted(x, routing, lora)
        out = x.new_empty(tokens, hidden)
        _combine_kernel[tokens, cdiv(hidden, _COMBINE_BLOCK)](
            *results, table, shared, logits, out, tokens, EXPERTS=count, TOP_K=top_k, SIZE=hidden,
            BLOCK=_COMBINE_BLOCK, num_warps=4,
        )  # fmt: skip
        return out

    def _run_adapted(
        self, x: Tensor, routing: Routing, lora: ExpertsLora[Tensor]
    ) -> tuple[Tensor, int]:
        """Keep the activation apart from the first matmul, since LoRA comes between them."""
        slots, add_lora = lora.adapter_slots, import_optional("triton_expert_lora")
        gate_up = self.mlps.multiply("gate_up", x, routing)
        if slots is not None:
            add_lora(slots, routing, x, gate_up, lora.gate_up)
        results = self.mlps.multiply("down", inner := silu_mul(gate_up), routing)
        if slots is not None:
            add_lora(slots, routing, inner, results, lora.down)
        return results, 0


class UnquantizedMlps:
    def __init__(self, count: int, gate_up: Tensor, down: Tensor) -> None:
        """`gate_up` is [E * 2 * width, hidden], and `down` is [E * hidden, width]."""
        self.gate_up, self.down = gate_up, down
        self._count, self._hidden, self._width = count, gate_up.shape[1], down.shape[1]
        self._itemsize, self._block_e = down.itemsize, next_power_of_2(count)

    def scratch_words(self, choices: int) -> int:
        width = self._width  # `multiply` needs room for the gate and up of each choice
        return self._words(choices * width) + self._words(choices * max(self._hidden, width))

    def run(self, x: Tensor, routing: Routing) -> tuple[Tensor, int]:
        table, tokens, choices, inner = routing
        results = inner + self._words(choices * self._width)
        self._launch((x, 0, self.gate_up, table, inner), routing, choices // tokens, gated=True)
        self._launch((table, inner, self.down, table, results), routing, 1, gated=False)
        return table, results

    def multiply(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        table, _, choices, free = routing
        weights = self.gate_up if name == "gate_up" else self.down
        self._launch((x, 0, weights, table, free), routing, choices // len(x), gated=False)
        size = choices * (len(weights) // self._count)
        return table[free:].view(x.dtype)[:size].view(choices, -1)

    def _launch(
        self,
        operands: tuple[Tensor, int, Tensor, Tensor, int],
        routing: Routing,
        per_row: int,
        *,
        gated: bool,
    ) -> None:
        """`operands` are x and its offset, the weights, and the table and the output's offset."""
        count, (height, inputs) = self._count, operands[2].shape
        outputs, name = height // count // (1 + gated), "gate_up" if gated else "down"
        tile = _FLOAT32_TILE if self._itemsize == 4 else TILES[name, routing.phase]
        _expert_matmul_kernel[(routing.tiles(count, tile.rows) * cdiv(outputs, tile.outputs),)](
            *operands, routing.tokens, EXPERTS=count, HEIGHT=outputs, WIDTH=inputs, PER_ROW=per_row,
            GATED=gated, BLOCK_E=self._block_e, BLOCK_M=tile.rows, BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _words(self, elements: int) -> int:
        return _align(cdiv(elements * self._itemsize, 4))


def _align(offset: int) -> int:
    """Round up to a multiple of 16, so that every offset gives the same variant."""
    return offset + -offset % 16


@triton.jit
def _topk_pointers(table_ptr, tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Return where the table has the choices' experts and their weights."""
    ids_ptr = table_ptr + EXPERTS * (1 + tokens)
    return ids_ptr, (ids_ptr + tokens * TOP_K).to(tl.pointer_type(tl.float32))


@kernel(do_not_specialize=["tokens"])
def _route_kernel(
    logits_ptr, table_ptr, tokens,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    experts, ranks = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    valid = experts < EXPERTS
    logits = tl.load(logits_ptr + token * WIDTH + experts, mask=valid, other=0.0).to(tl.float32)
    # Turn an infinite logit into NaN, so that it cannot look like an unlikely expert.
    logits = tl.where(valid, logits + logits * 0.0, float("-inf"))
    probs = tl.exp(logits - tl.max(logits, 0))
    total = tl.sum(probs, 0)
    probs = tl.where(valid, tl.where(probs >= 0.0, probs, 0.0), -1.0)  # replace NaN with 0
    topk_ids, topk_weights = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for rank in range(TOP_K):
        best = tl.max(probs, 0)
        expert = tl.min(tl.where(probs == best, experts, BLOCK_E), 0)
        topk_ids = tl.where(ranks == rank, expert, topk_ids)
        topk_weights = tl.where(ranks == rank, best, topk_weights)
        probs = tl.where(experts == expert, -1.0, probs)
    if RENORMALIZE:
        total = tl.sum(topk_weights, 0) + total * 0.0
    ids_ptr, weights_ptr = _topk_pointers(table_ptr, tokens, EXPERTS, TOP_K)
    tl.store(ids_ptr + token * TOP_K + ranks, topk_ids, mask=ranks < TOP_K)
    tl.store(weights_ptr + token * TOP_K + ranks, topk_weights / total, mask=ranks < TOP_K)


@kernel(do_not_specialize=["tokens"])
def _group_kernel(
    table_ptr, tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """List the choices that selected one expert."""
    expert = tl.program_id(0)
    ids_ptr, _ = _topk_pointers(table_ptr, tokens, EXPERTS, TOP_K)
    size = 0
    for first in range(0, tokens * TOP_K, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        matches = tl.load(ids_ptr + choices, mask=choices < tokens * TOP_K, other=-1) == expert
        positions = size + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(table_ptr + EXPERTS + expert * tokens + positions, choices, mask=matches)
        size += tl.sum(matches.to(tl.int32), 0)
    tl.store(table_ptr + expert, size)


@triton.jit
def expert_rows(
    table_ptr, tile, tokens, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Return a row tile's expert, its rows' choices, and which of its rows are in use.

    Row tiles are numbered consecutively across the experts, so an expert with no rows has no tile.
    The expert of a tile that is left over is EXPERTS or more.
    """
    experts = tl.arange(0, BLOCK_E)
    sizes = tl.load(table_ptr + experts, mask=experts < EXPERTS, other=0)
    tiles = (sizes + BLOCK_M - 1) // BLOCK_M
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    indices = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    has_row = indices < tl.load(table_ptr + expert, mask=expert < EXPERTS, other=0)
    choices = tl.load(table_ptr + EXPERTS + expert * tokens + indices, mask=has_row, other=0)
    return expert.to(tl.int64), choices, has_row


@kernel(do_not_specialize=["tokens"])
def _expert_matmul_kernel(
    x_ptr, x_offset, weights_ptr, table_ptr, out_offset, tokens,
    EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PER_ROW: tl.constexpr,
    GATED: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    x_ptr = (x_ptr + x_offset).to(weights_ptr.dtype)
    out_ptr = (table_ptr + out_offset).to(weights_ptr.dtype)
    # An expert's programs are adjacent, so that they share its weights in L2.
    tiles_n = (HEIGHT + BLOCK_N - 1) // BLOCK_N
    tile, first_n = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n * BLOCK_N
    expert, choices, has_row = expert_rows(table_ptr, tile, tokens, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    # Rows of gate and up alternate, so that one product has both and a thread holds each pair.
    PARTS: tl.constexpr = 2 if GATED else 1
    n, inner = tl.arange(0, PARTS * BLOCK_N), tl.arange(0, BLOCK_K)
    weight_rows = n % PARTS * HEIGHT + tl.minimum(first_n + n // PARTS, HEIGHT - 1)
    x_ptrs = x_ptr + (choices // PER_ROW).to(tl.int64)[:, None] * WIDTH + inner[None, :]
    w_ptrs = weights_ptr + (expert * PARTS * HEIGHT + weight_rows)[:, None] * WIDTH + inner[None, :]
    acc = tl.zeros([BLOCK_M, PARTS * BLOCK_N], tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        inside = (first + inner < WIDTH)[None, :]
        x = tl.load(x_ptrs + first, mask=has_row[:, None] & inside, other=0.0)
        w = tl.load(w_ptrs + first, mask=inside, other=0.0)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    if GATED:
        gate, up = tl.split(tl.reshape(acc, [BLOCK_M, BLOCK_N, 2]))
        acc = gate * tl.sigmoid(gate) * up
    columns = (first_n + tl.arange(0, BLOCK_N))[None, :]
    out_ptrs = out_ptr + choices.to(tl.int64)[:, None] * HEIGHT + columns
    tl.store(out_ptrs, acc, mask=has_row[:, None] & (columns < HEIGHT))


@kernel(do_not_specialize=["tokens"])
def _combine_kernel(
    results_ptr, offset, table_ptr, shared_ptr, logits_ptr, out_ptr, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < SIZE
    total = tl.zeros([BLOCK], tl.float32)
    if shared_ptr is not None:
        logit = tl.load(logits_ptr + token * (EXPERTS + 1) + EXPERTS).to(tl.float32)
        shared = tl.load(shared_ptr + token * SIZE + columns, mask=mask, other=0.0)
        total += shared.to(tl.float32) / (1.0 + tl.exp(logit * 0.0 - logit))
    results_ptr = (results_ptr + offset).to(out_ptr.dtype)
    _, weights_ptr = _topk_pointers(table_ptr, tokens, EXPERTS, TOP_K)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        result = tl.load(results_ptr + choice * SIZE + columns, mask=mask, other=0.0)
        total += tl.load(weights_ptr + choice) * result.to(tl.float32)
    tl.store(out_ptr + token * SIZE + columns, total, mask=mask)

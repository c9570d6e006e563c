"""Routed experts, implemented by `csrc/experts.c`."""

from server.core.buffer import Buffer, dtype_name
from server.core.config import ExpertsConfig
from server.core.kernels import Blocks, ExpertsLora, split_matrices
from server.platforms.cpu.buffer import dtype_code
from server.platforms.cpu.stream import AddressTable, Argument, Stream
from server.platforms.device import import_optional


class NativeExperts:
    def __init__(self, stream: Stream, config: ExpertsConfig, gate_up: Blocks, down: Blocks):
        self._stream, self._config = stream, config
        self.gate_up = AddressTable(split_matrices(gate_up, 2 * config.count))
        self.down = AddressTable(split_matrices(down, config.count))

    def __call__(
        self, x: Buffer, logits: Buffer, shared: Buffer | None, lora: ExpertsLora | None = None
    ) -> Buffer:
        stream, top_k, (rows, width) = self._stream, self._config.top_k, x.shape
        routing = self._route(logits)
        sorted_x = stream.empty(rows * top_k, width, dtype=dtype_name(x))
        stream.launch("dispatch", rows, *routing, sorted_x, x, width * x.itemsize)
        gate_up = self._multiply(routing, sorted_x, self.gate_up)
        adapters = None
        if lora and lora.adapter_slots is not None:
            arguments = stream, lora.adapter_slots, routing, top_k
            adapters = import_optional("native_expert_lora")(*arguments)
            adapters.add(sorted_x, gate_up, lora.gate_up)
        inner_width = gate_up.shape[1] // 2
        inner = stream.empty(rows * top_k, inner_width, dtype=dtype_name(x))
        stream.launch("silu_mul", rows, inner, dtype_code(x), gate_up, inner_width, top_k)
        results, out = self._multiply(routing, inner, self.down), stream.empty(rows, width)
        if lora and adapters:
            adapters.add(inner, results, lora.down)
        stream.launch("combine", rows, *routing, out, results, width, shared, logits)
        return out

    def _route(self, logits: Buffer) -> tuple[Argument, ...]:
        """Select and sort each row's experts, and return the fields of `struct routing`."""
        stream, config, (rows, width) = self._stream, self._config, logits.shape
        choices = rows * config.top_k
        sizes = (choices, choices, config.count + 1, config.count + 1)
        topk_ids, sorted_rows, offsets, active = (stream.empty(n, dtype="int32") for n in sizes)
        topk = topk_ids, stream.empty(choices)
        routing = config.count, config.top_k, *topk, sorted_rows, offsets, active
        stream.launch("route", rows, *routing, logits, width, config.normalizes)
        stream.launch("group_choices", rows, *routing)
        return routing

    def _multiply(self, routing: tuple[Argument, ...], x: Buffer, table: AddressTable) -> Buffer:
        first, parts = table.tensors[0], len(table.tensors) // self._config.count
        (height, width), choices = first.shape, x.shape[0]
        out = self._stream.empty(choices, parts * height)
        operands = (x, dtype_code(x), width, dtype_code(first), table, parts, height)
        rows = choices // self._config.top_k
        self._stream.launch("expert_matmul", rows, *routing, out, *operands)
        return out

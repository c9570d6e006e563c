"""The adapter slots: device memory for the adapters that one batch can use.

They are allocated before graph capture, and kernels read each row's adapter slot and its ranks from
the device. So one graph serves any adapters, and loading one only writes to its adapter slot.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple

from server.core.buffer import ITEMSIZE, Buffer, Shape, split_rows
from server.core.device import TRANSFER_BYTES, Device
from server.core.kernels import ExpertsLora, Kernels, LoraKernels, LoraWeights, SavedMatrices
from server.errors import LaunchError
from server.layers.lora.targets import EMBEDDING, HEAD, Module

_HEAD_LAYERS = ("embed", "head")  # the linear layer of a tied head, and of an untied one


class Matrices(NamedTuple):
    """One rank's shard of an adapter's A and B for one module. A linear layer is one expert."""

    a: Buffer  # [experts, rank, width]
    b: Buffer  # [experts, rank, height], already scaled


class AdapterWeights(NamedTuple):
    """One rank's shard of an adapter, in host memory. Both mappings are keyed by module name."""

    low_rank: Mapping[str, Matrices]
    saved: Mapping[str, Buffer]  # the embedding or the head that replaces the base model's


class AdapterSlotShape(NamedTuple):
    targets: Mapping[str, Sequence[Module]]  # the modules that each layer fuses
    saved: Mapping[str, Shape]  # the whole matrices that an adapter may replace
    slots: int
    max_rank: int
    dtype: str

    def buffer_shapes(self) -> Iterator[Shape]:
        """Yield the shapes of each layer's A and B, and then those of the whole matrices."""
        for parts in self.targets.values():
            entries, rank = self.slots * parts[0].experts, self.max_rank * parts[0].rank_factor
            yield entries, len(parts), rank, parts[0].width
            yield entries, rank, sum(part.height for part in parts)
        yield from ((self.slots, *shape) for shape in self.saved.values())

    def nbytes(self) -> int:
        return sum(map(prod, self.buffer_shapes())) * ITEMSIZE[self.dtype]

    def allocate(self, device: Device, kernels: Kernels) -> "LoraSlots":
        return LoraSlots(self, device, kernels)


class _Selection(NamedTuple):
    row_slots: Buffer
    kernels: LoraKernels


class LoraSlots:
    """Invariants: the tensors never move, and `select` is called before each forward pass."""

    def __init__(self, shape: AdapterSlotShape, device: Device, kernels: Kernels) -> None:
        self.count, targets = shape.slots, shape.targets
        self._targets, self._kernels, self._ops = targets, kernels, device.ops
        self._selection: Callable[[], _Selection] | None = None
        max_parts = max(map(len, targets.values()))
        self._ranks = device.int_zeros(len(targets), self.count, max_parts)
        edges = [[0, *accumulate(part.height for part in parts)] for parts in targets.values()]
        padded = [edge for row in edges for edge in row + row[-1:] * (max_parts + 1 - len(row))]
        device_edges = device.constant(array("i", padded)).view((len(edges), max_parts + 1))
        # One allocation. On the CPU, its pages take memory only as adapters are written to them.
        shapes = list(shape.buffer_shapes())
        sizes = list(map(prod, shapes))
        flat = split_rows(device.zeros((sum(sizes),), shape.dtype), sizes)
        buffers = (buffer.view(form) for buffer, form in zip(flat, shapes, strict=True))
        self.layers = {
            name: LoraWeights(
                next(buffers),
                next(buffers),
                self._ranks[index],
                device_edges[index],
                tuple(edges[index]),
            )
            for index, name in enumerate(targets)
        }
        self.saved = {
            name: SavedMatrices(next(buffers), device.int_zeros(self.count)) for name in shape.saved
        }

    def select(self, row_slots: Buffer | None) -> None:
        """Set each row's adapter slot for the next layers: from 1, or 0 for no adapter."""
        self._selection = None
        if row_slots is not None:
            # The identity check would report this step's temporary tensors, but skips a `partial`.
            self._selection = partial(_Selection, row_slots, self._kernels.lora(row_slots))

    def hook_for(self, layer: str) -> Callable[[Buffer, Buffer], None] | None:
        """Return the function that adapts a linear layer's output, or None if no adapter can."""
        if layer in _HEAD_LAYERS and HEAD in self.saved:
            return partial(self._adapt_head, layer)
        return partial(self._add_to, layer) if layer in self.layers else None

    def adapt_embedding(self, input_ids: Buffer, embedded: Buffer, vocab_start: int) -> None:
        """Apply the adapters to this rank's lookups, before the all-reduce."""
        if self._selection is None:
            return
        kernels = self._selection().kernels
        if EMBEDDING in self.saved:
            kernels.replace_embedding(input_ids, embedded, self.saved[EMBEDDING], vocab_start)
        if EMBEDDING in self.layers:
            kernels.add_embedding(input_ids, embedded, self.layers[EMBEDDING], vocab_start)

    def for_experts(self, prefix: str) -> ExpertsLora | None:
        """Return this step's LoRA for a layer's routed experts, or None if the slots omit them."""
        if (gate_up := self.layers.get(f"{prefix}experts.gate_up")) is None:
            return None
        row_slots = None if self._selection is None else self._selection().row_slots
        return ExpertsLora(row_slots, gate_up, self.layers[f"{prefix}experts.down"])

    def write(self, slot: int, adapter: AdapterWeights) -> None:
        """Copy an adapter into an adapter slot, and read all of it back to verify it."""
        copies = [*self._low_rank_copies(slot - 1, adapter), *self._saved_copies(slot - 1, adapter)]
        for _, target, source in copies:
            target.copy_(source)
        for name, target, source in copies:
            if self._ops.to_bytes(target) != self._ops.to_bytes(source):
                raise LaunchError(
                    f"The content check failed for {name} in adapter slot {slot}. "
                    "Restart the server. If this happens again, the memory may be faulty."
                )

    def _low_rank_copies(
        self, index: int, adapter: AdapterWeights
    ) -> Iterator[tuple[str, Buffer, Buffer]]:
        """Yield the name, the target and the source of each copy."""
        ranks = self._ops.empty(self._ranks[:, 0].shape, "int32").fill_(0)
        for layer_index, (name, layer) in enumerate(self.layers.items()):
            for part, module in enumerate(self._targets[name]):
                if (matrices := adapter.low_rank.get(module.name)) is not None:
                    ranks[layer_index, part].fill_(rank := matrices.a.shape[1])
                    entries = slice(index * module.experts, (index + 1) * module.experts)
                    columns = slice(*layer.host_edges[part : part + 2])
                    yield module.name, layer.a[entries, part, :rank], matrices.a
                    yield module.name, layer.b[entries, :rank, columns], matrices.b
        yield "the ranks", self._ranks[:, index], ranks

    def _saved_copies(
        self, index: int, adapter: AdapterWeights
    ) -> Iterator[tuple[str, Buffer, Buffer]]:
        """Yield the copies of whole matrices in pieces, so that the check needs little memory."""
        for name, (matrices, is_present) in self.saved.items():
            flag = self._ops.empty((1,), "int32").fill_(int(name in adapter.saved))
            yield name, is_present[index : index + 1], flag
            if (source := adapter.saved.get(name)) is not None:
                step = TRANSFER_BYTES // (source.shape[1] * source.itemsize)
                for rows in (slice(start, start + step) for start in range(0, len(source), step)):
                    yield name, matrices[index, rows], source[rows]

    def _adapt_head(self, layer: str, x: Buffer, y: Buffer) -> None:
        if self._selection is not None:
            self._selection().kernels.replace_logits(x, y, self.saved[HEAD])
        if layer in self.layers:
            self._add_to(layer, x, y)

    def _add_to(self, layer: str, x: Buffer, y: Buffer) -> None:
        if self._selection is not None:
            self._selection().kernels.add(x, y, self.layers[layer])

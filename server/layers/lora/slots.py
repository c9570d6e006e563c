"""The adapter slots: device memory for the adapters that one batch can use.

They are allocated before graph capture, and kernels read each row's adapter slot and its ranks from
the device. So one graph serves any adapters, and loading one only writes to its adapter slot.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from server.core.buffer import ITEMSIZE, Buffer, split_rows
from server.core.device import Device
from server.core.kernels import AddLora, Kernels, LoraWeights
from server.errors import LaunchError
from server.layers.lora.targets import Module


class Matrices(NamedTuple):
    """One rank's shard of an adapter's A and B for one module, in host memory."""

    a: Buffer  # [rank, width]
    b: Buffer  # [rank, height], already scaled


AdapterWeights = Mapping[str, Matrices]  # keyed by module name
Targets = Mapping[str, Sequence[Module]]  # the modules that each linear layer fuses


class LoraSlots:
    """Invariants: the tensors never move, and `select` is called before each forward pass."""

    def __init__(
        self,
        targets: Targets,
        count: int,
        max_rank: int,
        dtype: str,
        device: Device,
        kernels: Kernels,
    ) -> None:
        self.count = count
        self._targets, self._kernels, self._ops = targets, kernels, device.ops
        self._add_lora: AddLora | None = None
        max_parts = max(map(len, targets.values()))
        self._ranks = device.int_zeros(len(targets), count, max_parts)
        edges = [[0, *accumulate(part.height for part in parts)] for parts in targets.values()]
        padded = [edge for row in edges for edge in row + row[-1:] * (max_parts + 1 - len(row))]
        device_edges = device.constant(array("i", padded)).view((len(edges), max_parts + 1))
        # One allocation. On the CPU, its pages take memory only as adapters are written to them.
        sizes = [count * max_rank * size for parts in targets.values() for size in _sizes(parts)]
        buffers = iter(split_rows(device.zeros((sum(sizes),), dtype), sizes))
        self.layers = {
            name: LoraWeights(
                next(buffers).view((count, len(parts), max_rank, parts[0].width)),
                next(buffers).view((count, max_rank, edges[index][-1])),
                self._ranks[index],
                device_edges[index],
                tuple(edges[index]),
            )
            for index, (name, parts) in enumerate(targets.items())
        }

    @staticmethod
    def nbytes(targets: Targets, count: int, max_rank: int, dtype: str) -> int:
        elements = sum(size for parts in targets.values() for size in _sizes(parts))
        return count * max_rank * elements * ITEMSIZE[dtype]

    def select(self, row_slots: Buffer | None) -> None:
        """Set each row's adapter slot for the next linear layers: from 1, or 0 for no adapter."""
        # The identity check would report this step's temporary tensors, but skips a `partial`.
        self._add_lora = None if row_slots is None else partial(self._kernels.lora(row_slots))

    def hook_for(self, layer: str) -> Callable[[Buffer, Buffer], None] | None:
        """Return the function that adds LoRA to a layer's output, or None if it has no LoRA."""
        return partial(self._add_to, layer) if layer in self.layers else None

    def write(self, slot: int, adapter: AdapterWeights) -> None:
        """Copy an adapter into an adapter slot, and read all of it back to verify it."""
        ranks, copies = self._ops.empty(self._ranks[:, 0].shape, "int32").fill_(0), []
        for index, (name, layer) in enumerate(self.layers.items()):
            for part, module in enumerate(self._targets[name]):
                if (matrices := adapter.get(module.name)) is not None:
                    ranks[index, part].fill_(rank := len(matrices.a))
                    columns = slice(*layer.host_edges[part : part + 2])
                    copies.append((module.name, layer.a[slot - 1, part, :rank], matrices.a))
                    copies.append((module.name, layer.b[slot - 1, :rank, columns], matrices.b))
        copies.append(("the ranks", self._ranks[:, slot - 1], ranks))
        for _, target, source in copies:
            target.copy_(source)
        for name, target, source in copies:
            if self._ops.to_bytes(target) != self._ops.to_bytes(source):
                raise LaunchError(
                    f"The content check failed for {name} in adapter slot {slot}. "
                    "Restart the server. If this happens again, the memory may be faulty."
                )

    def _add_to(self, layer: str, x: Buffer, y: Buffer) -> None:
        if self._add_lora is not None:
            self._add_lora(x, y, self.layers[layer])


def _sizes(modules: Sequence[Module]) -> tuple[int, int]:
    """Return the number of elements in A and in B, per adapter slot and per unit of rank."""
    return len(modules) * modules[0].width, sum(module.height for module in modules)

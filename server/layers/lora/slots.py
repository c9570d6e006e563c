"""Room on the device for the adapters of one batch.

The slots exist before capture, and kernels read each row's slot and each slot's ranks from the
device. So one graph serves any adapters, and to load one is to write into a slot.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from server.core.device import Device
from server.core.kernels import Kernels, LoraWeights
from server.errors import LaunchError
from server.layers.lora.targets import Module


class Matrices(NamedTuple):
    """One rank's share of an adapter's change to one module, in host memory."""

    a: Tensor  # [rank, width]
    b: Tensor  # [rank, height], already scaled


AdapterWeights = Mapping[str, Matrices]  # by the module's name
Targets = Mapping[str, Sequence[Module]]


class LoraSlots:
    def __init__(
        self,
        targets: Targets,
        count: int,
        max_rank: int,
        dtype: torch.dtype,
        device: Device,
        kernels: Kernels,
    ) -> None:
        self.count = count
        self._targets, self._kernels = targets, kernels
        self._add: Callable[[Tensor, Tensor, LoraWeights], None] | None = None
        most = max(map(len, targets.values()))
        self._ranks = device.zeros((len(targets), count, most), torch.int32)
        edges = [[0, *accumulate(each.height for each in own)] for own in targets.values()]
        padded = [own + own[-1:] * (most + 1 - len(own)) for own in edges]
        on_device = torch.tensor(padded, dtype=torch.int32).to(device.torch_device)
        # One allocation, whose pages the CPU touches only as far as adapters fill them.
        sizes = [count * max_rank * size for own in targets.values() for size in _sizes(own)]
        spaces = iter(device.zeros((sum(sizes),), dtype).split(sizes))
        self.layers = {
            name: LoraWeights(
                next(spaces).view(count, len(own), max_rank, -1),
                next(spaces).view(count, max_rank, -1),
                self._ranks[index],
                on_device[index],
                tuple(edges[index]),
            )
            for index, (name, own) in enumerate(targets.items())
        }

    @staticmethod
    def nbytes(targets: Targets, count: int, max_rank: int, dtype: torch.dtype) -> int:
        return count * max_rank * sum(sum(_sizes(own)) for own in targets.values()) * dtype.itemsize

    def select(self, slots: Tensor | None) -> None:
        """Says which slot each row of the next linear layers has: from 1, or 0 for none."""
        # The identity check does not look inside a `partial`, and these tensors are one step's.
        self._add = None if slots is None else partial(self._kernels.lora(slots))

    def adapter_of(self, layer: str) -> Callable[[Tensor, Tensor], None] | None:
        """What adds the selected adapters' term to that layer's output, if it has slots."""
        return partial(self._adapt, layer) if layer in self.layers else None

    def write(self, slot: int, adapter: AdapterWeights) -> None:
        """Commits an adapter in place, and reads all of it back."""
        ranks, copies = torch.zeros(self._ranks[:, 0].shape, dtype=torch.int32), []
        for index, (name, layer) in enumerate(self.layers.items()):
            for part, module in enumerate(self._targets[name]):
                if (matrices := adapter.get(module.name)) is not None:
                    ranks[index, part] = rank = len(matrices.a)
                    columns = slice(*layer.host_edges[part : part + 2])
                    copies.append((module.name, layer.a[slot - 1, part, :rank], matrices.a))
                    copies.append((module.name, layer.b[slot - 1, :rank, columns], matrices.b))
        copies.append(("the ranks", self._ranks[:, slot - 1], ranks))
        for _, target, source in copies:
            target.copy_(source)
        for name, target, source in copies:
            if not torch.equal(target.cpu(), source):
                raise LaunchError(
                    f"The content check failed for {name} in adapter slot {slot}. "
                    "Start again; if it recurs, suspect the memory."
                )

    def _adapt(self, layer: str, x: Tensor, y: Tensor) -> None:
        if self._add is not None:
            self._add(x, y, self.layers[layer])


def _sizes(modules: Sequence[Module]) -> tuple[int, int]:
    """The elements of A and of B, for each slot and unit of rank."""
    return len(modules) * modules[0].width, sum(module.height for module in modules)

"""A rank's tensors as the layers see them: by the spec's names, relative to a prefix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from server.core.kernels import Kernels, Norm
from server.layers.linear import Linear

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.config import ModelConfig
    from server.core.device import Device
    from server.layers.lora.slots import LoraSlots
    from server.layers.quantization import QuantMethod


class Weights(NamedTuple):
    tensors: Mapping[str, Sequence[Tensor]]  # each parameter, as a stack of blocks of rows
    offloaded: Mapping[str, Tensor]  # what must be copied into a parameter before each use
    quantization: QuantMethod
    device: Device
    kernels: Kernels
    prefix: str = ""
    lora: LoraSlots | None = None

    def under(self, prefix: str) -> Weights:
        return self._replace(prefix=self.prefix + prefix)

    def find(self, name: str) -> Tensor | None:
        """A parameter of one block, if the spec has it."""
        blocks = self.tensors.get(self.prefix + name)
        return None if blocks is None else blocks[0]

    def blocks(self, name: str) -> Sequence[Tensor]:
        return self.tensors[self.prefix + name]

    def norm(self, name: str, config: ModelConfig) -> Norm:
        return Norm(self.blocks(f"{name}.weight")[0], config.rms_norm_eps, config.norm_offset)

    def linear(self, name: str, *, row_parallel: bool = False) -> Linear:
        """A row-parallel layer has some of the columns on each rank, and sums over the ranks."""
        group, bias = self.device.group, self.find(f"{name}.bias")
        weight = self.quantization.linear_weight(self, f"{name}.weight")
        adapt = self.lora.adapter_of(self.prefix + name) if self.lora else None
        if not row_parallel or group.size == 1:
            return Linear(weight, bias, adapt=adapt)
        return Linear(weight, None if group.rank else bias, group, adapt)

    def uploads(self) -> list[tuple[Tensor, Tensor]]:
        """Each device buffer under the prefix, and the host tensor that fills it."""
        return [
            (self.tensors[name][0], host)
            for name, host in self.offloaded.items()
            if name.startswith(self.prefix)
        ]

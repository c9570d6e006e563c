"""A rank's tensors as the layers look them up: by spec name, relative to a prefix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from server.core.buffer import Buffer
from server.core.kernels import Blocks, Kernels, Norm
from server.layers.linear import Linear

if TYPE_CHECKING:
    from server.core.config import ModelConfig
    from server.core.device import Device
    from server.layers.lora.slots import LoraSlots
    from server.layers.quantization.method import QuantMethod


class Weights(NamedTuple):
    tensors: Mapping[str, Blocks]
    offloaded: Mapping[str, Buffer]  # host tensors, copied to the device before each use
    quantization: QuantMethod
    device: Device
    kernels: Kernels
    prefix: str = ""
    lora: LoraSlots | None = None

    def under(self, prefix: str) -> Weights:
        return self._replace(prefix=self.prefix + prefix)

    def find(self, name: str) -> Buffer | None:
        """Return a single-block parameter, or None if the model does not have it."""
        blocks = self.tensors.get(self.prefix + name)
        return None if blocks is None else blocks[0]

    def blocks(self, name: str) -> Blocks:
        return self.tensors[self.prefix + name]

    def norm(self, name: str, config: ModelConfig) -> Norm:
        return Norm(self.blocks(f"{name}.weight")[0], config.rms_norm_eps, config.norm_offset)

    def linear(self, name: str, *, row_parallel: bool = False) -> Linear:
        """Build a linear layer. A row-parallel one has sharded inputs, and all-reduces."""
        group, bias = self.device.group, self.find(f"{name}.bias")
        weight = self.quantization.linear_weight(self, f"{name}.weight")
        add_lora = self.lora.hook_for(self.prefix + name) if self.lora else None
        if not row_parallel or group.size == 1:
            return Linear(weight, bias, add_lora=add_lora)
        # Only rank 0 adds the bias, so that the sum contains it once.
        return Linear(weight, None if group.rank else bias, group, add_lora)

    def uploads(self) -> list[tuple[Buffer, Buffer]]:
        """Return (device buffer, host tensor) for each offloaded parameter under the prefix."""
        return [
            (self.tensors[name][0], host)
            for name, host in self.offloaded.items()
            if name.startswith(self.prefix)
        ]

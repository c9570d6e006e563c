"""What the runners of the served model and of its draft model have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.device import Device
    from server.core.forward_batch import ForwardBatch
    from server.engine.graphs import DecodeGraphs
    from server.models.decoder import Decoder


class BaseRunner(ABC):
    def __init__(
        self, model: Decoder, kv_pool: Tensor, states: Mapping[int, Tensor], device: Device
    ) -> None:
        """`states` has the state slots of each recurrent layer, which is not in `kv_pool`."""
        self.model, self.device = model, device
        self.caches = list(kv_pool)  # one for each layer
        for layer, state_slots in sorted(states.items()):
            self.caches.insert(layer, state_slots)
        self.kv_pool = kv_pool  # [layers, slots, 2 * KV heads, head size]
        self.recurrent_layers = frozenset(states)
        self.graphs: DecodeGraphs | None = None

    @abstractmethod
    def run_eagerly(self, batch: ForwardBatch) -> Tensor:
        """Run what the graphs capture, without a graph. Return a row for each token."""

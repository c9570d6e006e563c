"""A model with its caches and graphs: the one that is served, or its draft."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from server.core.config import PAGE_SIZE
from server.core.forward_batch import ForwardBatch
from server.engine.graphs import DecodeGraphs
from server.models.decoder import Decoder


class Network(ABC):
    def __init__(self, model: Decoder, kv_pool: Tensor, states: Mapping[int, Tensor]) -> None:
        """`kv_pool` is [layers, slots, 2 * KV heads, head size].

        A recurrent layer is not in that pool. `states` has its slots, by the layer's index.
        """
        self.model = model
        self.caches = list(kv_pool)
        for layer, slots in sorted(states.items()):
            self.caches.insert(layer, slots)
        self.recurrent_layers = frozenset(states)
        self.pages: Tensor = kv_pool.unflatten(1, (-1, PAGE_SIZE))
        self.graphs: DecodeGraphs | None = None
        self.device = kv_pool.device

    @abstractmethod
    def forward(self, batch: ForwardBatch) -> Tensor:
        """What its graphs record: a row for each token."""

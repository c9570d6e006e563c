"""The `TokenSelector` that runs the Triton kernels. It needs no torch operator on the GPU."""

from array import array
from collections.abc import Mapping

import torch
from torch import Tensor

from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import SamplingBatch
from server.platforms.cuda.kernels.sampling import RowSettings, row_settings, select_tokens
from server.platforms.torch_ops.device import TorchBackedDevice

_NUM_SETTINGS = len(RowSettings._fields)


class TritonSelector:
    def __init__(self, device: TorchBackedDevice, vocab_size: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._requests: dict[int, RowSettings] = {}  # by request index
        # Most steps have the same requests as the step before, so their settings are cached.
        self._cached_indices: list[int] = []
        self._cached_settings: array[float] | None = None  # None if every row is greedy

    def add_request(self, index: int, sampling: Sampling) -> None:
        self._cached_indices = []
        self._requests[index] = row_settings(sampling, self._vocab_size)

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> None:
        if batch.request_indices != self._cached_indices:
            self._cached_indices, self._cached_settings = batch.request_indices, None
            rows = [self._requests[index] for index in batch.request_indices]
            if any(row.top_k != 1 for row in rows):
                self._cached_settings = array("d", [value for row in rows for value in row])
        if self._cached_settings:
            settings = arrays.float64["sampling"] = self._cached_settings[:]
            settings[_NUM_SETTINGS - 1 :: _NUM_SETTINGS] = array("d", batch.uniforms)

    def select(
        self, logits: Tensor, plan: None, tensors: Mapping[str, Tensor], masks: Mapping[int, bytes]
    ) -> Tensor:
        # Masks arrive after the step's upload, so they have one of their own.
        packed = self._device.to_device(pack_masks(masks, *logits.shape)) if masks else None
        return select_tokens(logits, tensors.get("sampling"), packed)

    def argmax(self, logits: Tensor) -> Tensor:
        return select_tokens(logits, None, None)

    def warm_up(self) -> None:
        """Launch both kernels. Each has one variant, and uninitialized logits are safe."""
        self.argmax(torch.empty(1, self._vocab_size, device=self._device.torch_device))


def pack_masks(masks: Mapping[int, bytes], rows: int, vocab_size: int) -> Tensor:
    """Lay out the masks as `select_tokens` takes them."""
    offsets, words = array("i", [0]) * rows, -(-vocab_size // 32)
    for number, row in enumerate(masks):
        offsets[row] = rows + number * words
    padded = [mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks.values()]
    return torch.frombuffer(bytearray().join([offsets, *padded]), dtype=torch.int32)

"""Uploads weights to a GPU through a ring of pinned buffers, on a dedicated stream."""

import queue
from collections.abc import Callable

import torch
from torch import Tensor

from server.core.device import TRANSFER_BYTES, WeightUploader


class PinnedRing(WeightUploader[Tensor]):
    """Allocates its buffers up front, since pinning memory during a capture would stall."""

    def __init__(self, size: int, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device, self._stream = device, stream
        self._free: queue.SimpleQueue[tuple[Tensor, torch.cuda.Event]] = queue.SimpleQueue()
        for _ in range(size):
            event = torch.cuda.Event()
            event.record(self._stream)  # torch creates the CUDA event on first use
            self._free.put((torch.empty(TRANSFER_BYTES, dtype=torch.uint8, pin_memory=True), event))

    def upload(self, fill: Callable[[Tensor], None], target: Tensor) -> None:
        if not target.is_cuda:  # an offloaded weight
            fill(target)
            return
        torch.cuda.set_device(self._device)
        buffer, sent = self._free.get()
        try:
            sent.synchronize()  # the last copy out of this buffer must have finished
            staged = buffer[: target.nbytes].view(target.dtype).view(target.shape)
            fill(staged)
            with torch.cuda.stream(self._stream):
                target.copy_(staged, non_blocking=True)
            sent.record(self._stream)
        finally:
            self._free.put((buffer, sent))

    def wait(self) -> None:
        """Wait for this stream only: synchronizing the device would break a running capture."""
        self._stream.synchronize()

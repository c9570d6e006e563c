"""The parts of `Device` that are the same wherever a buffer is a `torch.Tensor`."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from server.core.device import Device, HostArrays, ReadBack
from server.core.sampler import Sampler, SamplerLimits
from server.platforms.collectives import TorchProcessGroup
from server.platforms.device import DeviceOptions, SingleRank
from server.platforms.host_memory import release_host_memory
from server.platforms.torch_ops.buffers import TorchOps
from server.platforms.torch_ops.sampler import TorchSampler
from server.platforms.torch_ops.selector import TorchSelector


class TorchReadBack:
    """Concatenates the tensors as 32-bit words. On the CPU, that is the whole transfer."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._typecodes = ["f" if tensor.is_floating_point() else "i" for tensor in tensors]
        self._offsets = [0, *accumulate([tensor.nbytes for tensor in tensors])]
        words = [tensor.view(torch.int32).flatten() for tensor in tensors]
        self._words = words[0] if len(words) == 1 else torch.cat(words)

    def wait(self) -> "list[array[Any]]":
        data = self._words.numpy().tobytes()
        parts = zip(self._typecodes, pairwise(self._offsets), strict=True)
        return [array(typecode, data[start:stop]) for typecode, (start, stop) in parts]


class TorchBackedDevice(Device[Tensor]):
    tolerance = 0.5  # the noise allowed in a row of logits, relative to their spread

    def __init__(self, options: DeviceOptions, torch_device: torch.device) -> None:
        # This fixes the thread's OpenMP team, before commit's threads set theirs.
        torch.get_num_threads()
        self.torch_device, self.ops = torch_device, TorchOps()
        rank, size = options.rank, options.tp_size
        self.group = TorchProcessGroup(rank, size, torch_device) if size > 1 else SingleRank()
        self.kernels_version = f"torch {torch.__version__}"
        self.notes, self.warnings = [], []

    def agrees(self, logits: Tensor, expected: Tensor) -> bool:
        """Accept any one close row: noise moves a few rows far, but a fault moves them all."""
        if expected.shape[1] == 1:
            # A single score has no spread, and one row could be close by chance. The median row
            # is far less noisy than the worst, so its tolerance is tighter.
            error = (logits - expected).abs().median()
            return bool(error <= self.tolerance / 2 * expected.abs().mean())
        return bool(((logits - expected).std(1) <= self.tolerance * expected.std(1)).any())

    def sampler(self, limits: SamplerLimits) -> Sampler[Tensor]:
        return TorchSampler(self, limits, TorchSelector(self, limits.vocab_size))

    def upload(self, arrays: HostArrays) -> dict[str, Tensor]:
        # The float64 arrays go first, so that they are aligned.
        parts: list[array[Any]] = [array("d", values) for values in arrays.float64.values()]
        parts += [array("i", values) for values in arrays.int32.values()]
        words = self.to_device(torch.frombuffer(bytearray().join(parts), dtype=torch.int32))
        views = words.split_with_sizes([len(part) * part.itemsize // 4 for part in parts])
        tensors = dict(zip([*arrays.float64, *arrays.int32], views, strict=True))
        for name in arrays.float64:
            tensors[name] = tensors[name].view(torch.float64)
        return tensors

    def to_device(self, host: Tensor) -> Tensor:
        """Copy one tensor to the device, without waiting for earlier work."""
        return host

    def read_back(self, tensors: Sequence[Tensor]) -> ReadBack:
        return TorchReadBack(tensors)

    def gather(self, source: Tensor, rows: Tensor) -> Tensor:
        return source.index_select(0, rows)

    def scatter(self, target: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> None:
        target.index_put_(indices, values.to(target.dtype))

    def sum_rows(self, x: Tensor, counts: list[int]) -> Tensor:
        if len(x) == len(counts):
            return x
        return torch.stack([group.sum(0) for group in x.split_with_sizes(counts)])

    def release_memory(self) -> None:
        release_host_memory()

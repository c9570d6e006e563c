"""`BufferOps` for `torch.Tensor`, and a tensor view of any other buffer in host memory."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from server.core.buffer import (
    Buffer,
    BufferOps,
    Memory,
    Shape,
    dtype_name,
    extent,
    memory_of,
    row_major,
)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def as_tensor(buffer: Buffer) -> Tensor:
    """View a host buffer's memory as a tensor, which keeps the buffer alive."""
    return TorchOps().wrap(memory_of(buffer), dtype_name(buffer), buffer.shape, buffer.stride())


class TorchOps(BufferOps[Tensor]):
    def empty(self, shape: Shape, dtype: str) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype))

    def wrap(self, memory: Memory, dtype: str, shape: Shape, stride: Shape | None = None) -> Tensor:
        stride = row_major(shape) if stride is None else stride
        count = max(extent(shape, stride), 1)
        flat = torch.frombuffer(memory, dtype=torch_dtype(dtype), count=count)
        return flat.as_strided(shape, stride)

    def value_range(self, buffer: Tensor) -> tuple[float, float]:
        low, high = torch.stack(torch.aminmax(buffer)).tolist()  # much faster than `isfinite`
        return low, high

    def is_finite(self, buffer: Tensor) -> bool:
        if buffer.dtype != torch.float8_e4m3fn:
            return super().is_finite(buffer)
        # FP8 has no `aminmax`. Its two NaNs are the largest signed byte and the largest unsigned.
        return bool(buffer.view(torch.int8).max() < 0x7F and buffer.view(torch.uint8).max() < 0xFF)

    def to_bytes(self, buffer: Tensor) -> bytes:
        host = buffer.cpu().contiguous()
        return ctypes.string_at(host.data_ptr(), host.nbytes)

    def join_bytes(self, buffers: Sequence[Tensor]) -> bytes:
        return self.to_bytes(torch.cat(tuple(buffers)))  # one read back

    def inference_mode(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def use_one_core(self) -> None:
        torch.set_num_threads(1)  # each thread would otherwise start an OpenMP team of its own

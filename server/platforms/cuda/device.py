"""A GPU as a rank's device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from server.core.config import PAGE_SIZE
from server.core.device import KVBudget, KVBudgetRequest, WeightUploader
from server.core.kernels import Kernels, Recorder
from server.platforms.collectives import TorchProcessGroup
from server.platforms.cuda import internals, requirements, transfers
from server.platforms.cuda.graphs import CudaRecorder
from server.platforms.cuda.uploader import PinnedRing
from server.platforms.device import DeviceOptions, TorchBackedDevice
from server.platforms.torch_ops.kernels import TorchKernels

_DEFAULT_FRACTION = 0.85
_RUNTIME_BYTES = 1 << 30  # graphs, loaded kernels and cuBLAS's workspaces


def open_device(options: DeviceOptions) -> TorchBackedDevice:
    device = CudaDevice(options)
    requirements.check_gpus(options, device.torch_device)
    if options.attention_backend == "triton":
        requirements.check_triton()
        from server.platforms.cuda.kernel_cache import use_write_once_cache

        use_write_once_cache()
        internals.hash_triton_in_background()
    else:
        # From Hopper on SDPA prefers cuDNN, which builds a plan for each new length of history.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


class CudaDevice(TorchBackedDevice):
    canary_tokens = PAGE_SIZE  # both attention kernels, and many rows to tell noise from a fault
    shares_cores = False
    is_asynchronous = True

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__()
        self.torch_device = torch.device("cuda", options.base_gpu_id + options.local_rank)
        self.group = TorchProcessGroup(options.rank, options.tp_size, self.torch_device)
        self._triton = options.attention_backend == "triton"
        self._dequantizes = options.dequantize
        # torch hands out 32 streams in turn, so one made for each load would in time be shared.
        self._capture_streams: list[torch.cuda.Stream] = []
        self._recorders: WeakSet[CudaRecorder] = WeakSet()

    def kernels(self, dtype: torch.dtype) -> Kernels:
        if not self._triton:
            return TorchKernels()
        from server.platforms.cuda.triton_kernels import TritonKernels

        return TritonKernels(torch.cuda.get_device_capability(self.torch_device))

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes:
            return None
        if method == "fp8":
            return self._fp8_kernels
        if not self._triton:
            return super().quantized_kernels(method)
        from server.platforms.cuda.packed import TritonPackedKernels

        return TritonPackedKernels()

    @cached_property
    def _fp8_kernels(self) -> Any:
        """One for the rank's life, since it remembers which shapes it has probed."""
        from server.platforms.cuda import fp8

        if torch.cuda.get_device_capability(self.torch_device) < fp8.MIN_CAPABILITY:
            return None
        if not self._triton:
            return fp8.Fp8Kernels(self.torch_device, fp8.quantize_in_torch)
        from server.platforms.cuda.kernels.quantize import quantize_fp8

        return fp8.Fp8Kernels(self.torch_device, quantize_fp8)

    def recorder(self) -> Recorder | None:
        if not self._triton:
            return None
        taken = [recorder.stream for recorder in self._recorders]
        if len(taken) == len(self._capture_streams):
            self._capture_streams.append(torch.cuda.Stream())
        recorder = CudaRecorder(next(each for each in self._capture_streams if each not in taken))
        self._recorders.add(recorder)
        return recorder

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def placeholder(self, shape: tuple[int, ...], dtype: torch.dtype, *, on_host: bool) -> Tensor:
        """NaN, so that a graph that reads a weight which commit never wrote cannot pass."""
        device = None if on_host else self.torch_device
        tensor = torch.empty(shape, dtype=dtype, device=device, pin_memory=on_host)
        # All ones is NaN in each floating type. Integers may be used as indices, so they are zero.
        tensor.view(-1).view(torch.uint8).fill_(0xFF if dtype.is_floating_point else 0)
        return tensor

    @cached_property
    def _memory(self) -> tuple[int, int]:
        """The free and the total bytes, before any model took its share."""
        return torch.cuda.mem_get_info(self.torch_device)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        free, total = self._memory
        budget = (
            free
            - (1 - (request.mem_fraction_static or _DEFAULT_FRACTION)) * total
            - request.weights
        )
        share = "--mem-fraction-static"
        if (
            request.gpu_memory_utilization
        ):  # a share of the whole, so other programs' memory does not count
            allowed, share = (
                min(free, request.gpu_memory_utilization * total),
                "--gpu-memory-utilization",
            )
            budget = allowed - request.weights - request.working - _RUNTIME_BYTES
        return KVBudget(free, budget, f"Raise {share} or --tp-size, or use --cpu-offload-gb.")

    @cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device)

    def uploader(self, threads: int) -> WeightUploader:
        ring = PinnedRing(threads + 2, self.torch_device, self._upload_stream)
        self.synchronize()  # the placeholders must land before another stream brings weights
        return ring

    def upload(self, host: Tensor) -> Tensor:
        return transfers.upload(host, self.torch_device)

    def read_back(self, tensor: Tensor) -> Callable[[], Tensor]:
        return transfers.read_back(tensor)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        super().release_memory()
        internals.empty_caches(keep_workspaces=bool(self._recorders))

"""CUDA's implementation of `Device`."""

import time
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from server.core.buffer import Shape
from server.core.config import PAGE_SIZE
from server.core.device import Compiled, KVBudget, KVBudgetRequest, ReadBack, WeightUploader
from server.core.kernels import Kernels, Recorder
from server.core.sampler import Sampler, SamplerLimits
from server.platforms.cuda import internals, launch, requirements
from server.platforms.cuda.graphs import CudaRecorder
from server.platforms.cuda.kernels import ROW_RANGES
from server.platforms.cuda.uploader import PinnedRing
from server.platforms.device import DeviceOptions, import_optional
from server.platforms.torch_ops.buffers import torch_dtype
from server.platforms.torch_ops.device import TorchBackedDevice, TorchReadBack
from server.platforms.torch_ops.kernels import TorchKernels
from server.platforms.torch_ops.sampler import TorchSampler

_DEFAULT_FRACTION = 0.85
_RUNTIME_BYTES = 1 << 30  # graphs, kernels, cuBLAS's workspaces, and a dequantized matrix


def open_device(options: DeviceOptions) -> TorchBackedDevice:
    gpu = torch.device("cuda", options.base_gpu_id + options.local_rank)
    requirements.check_gpus(options, gpu)
    if options.attention_backend == "triton":
        requirements.check_triton()
    else:
        # From Hopper on SDPA prefers cuDNN, which builds a plan for each new length of history.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return CudaDevice(options, gpu, torch.cuda.get_device_capability(gpu))


class _PinnedReadBack(TorchReadBack):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        pinned = torch.empty(self._words.shape, dtype=torch.int32, pin_memory=True)
        self._words = pinned.copy_(self._words, non_blocking=True)
        self._copied = torch.cuda.Event()
        self._copied.record()

    def wait(self) -> "list[array[Any]]":
        self._copied.synchronize()  # not the stream, which may hold a later step by now
        return super().wait()


class CudaDevice(TorchBackedDevice):
    canary_tokens = PAGE_SIZE  # runs both attention kernels, with rows to tell noise from faults
    shares_cores = False
    is_asynchronous = True
    typical_flops = 2e14

    def __init__(
        self, options: DeviceOptions, gpu: torch.device, capability: tuple[int, int]
    ) -> None:
        super().__init__(options, gpu)
        self.capability = capability
        self.kernels_version += f" on {capability}"
        self._triton = options.attention_backend == "triton"
        self._kernels: Kernels[Tensor] = TorchKernels()
        if self._triton:
            self._kernels = import_optional("triton_kernels")(capability)
            self.row_ranges = ROW_RANGES
        self._dequantizes = options.dequantize
        # Reused, because torch cycles through 32 streams and would in time give out one twice.
        self._capture_streams: list[torch.cuda.Stream] = []
        self._recorders: WeakSet[CudaRecorder] = WeakSet()

    def kernels(self, dtype: str) -> Kernels[Tensor]:
        return self._kernels

    def sampler(self, limits: SamplerLimits) -> Sampler[Tensor]:
        if not self._triton:
            return super().sampler(limits)
        selector = import_optional("triton_selector")(self, limits.vocab_size)
        return TorchSampler(self, limits, selector)

    def quantized_kernels(self, method: str) -> Any:
        if self._dequantizes:
            return None
        return self._fp8_kernels if method == "fp8" else self._packed_kernels

    @cached_property
    def _packed_kernels(self) -> Any:
        if not self._triton:
            return import_optional("torch_packed")()
        return import_optional("triton_packed")(self.capability)

    @cached_property
    def _fp8_kernels(self) -> Any:
        quantize = import_optional("triton_quantize_fp8") if self._triton else None
        return import_optional("cuda_fp8")(self.capability, self._packed_kernels, quantize)

    def recorder(self) -> Recorder[Tensor] | None:
        if not self._triton:
            return None
        taken = [recorder.stream for recorder in self._recorders]
        if len(taken) == len(self._capture_streams):
            self._capture_streams.append(torch.cuda.Stream())
        free = (stream for stream in self._capture_streams if stream not in taken)
        recorder = CudaRecorder(next(free))
        self._recorders.add(recorder)
        return recorder

    def load_kernels(self, warm_up: Callable[[], None]) -> Compiled:
        if not self._triton:
            return super().load_kernels(warm_up)
        with launch.collect_variants() as variants:
            warm_up()
        began = time.monotonic()
        kernels = launch.load_variants(variants)
        return Compiled(kernels, time.monotonic() - began if kernels else 0)

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype), device=self.torch_device)

    def placeholder(self, shape: Shape, dtype: str, *, on_host: bool) -> Tensor:
        """Fill with NaN, so that a graph that reads an unwritten weight fails the canary."""
        device = None if on_host else self.torch_device
        tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device, pin_memory=on_host)
        # All ones is NaN in each floating type. Integers may be used as indices, so they are zero.
        tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0)
        return tensor

    @cached_property
    def _memory(self) -> tuple[int, int]:
        """The free and total bytes before any model was allocated."""
        return torch.cuda.mem_get_info(self.torch_device)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        free, total = self._memory
        fraction = request.mem_fraction_static or _DEFAULT_FRACTION
        dynamic = request.working + min(_RUNTIME_BYTES, total // 16)
        allowed, flag = free - max((1 - fraction) * total, dynamic), "--mem-fraction-static"
        if utilization := request.gpu_memory_utilization:
            # This is a share of the total, so other programs' memory does not count against it.
            allowed, flag = min(free, utilization * total) - dynamic, "--gpu-memory-utilization"
        budget = allowed - request.weights
        return KVBudget(free, budget, f"Raise {flag} or --tp-size, or use --cpu-offload-gb.")

    @cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device)

    def uploader(self, threads: int) -> WeightUploader[Tensor]:
        ring = PinnedRing(threads + 2, self.torch_device, self._upload_stream)
        self.synchronize()  # the placeholders must be filled before another stream writes weights
        return ring

    def to_device(self, host: Tensor) -> Tensor:
        # torch caches pinned memory, and reuses a block only after its copies have finished.
        pinned = torch.empty(host.shape, dtype=host.dtype, pin_memory=True).copy_(host)
        return pinned.to(self.torch_device, non_blocking=True)

    def read_back(self, tensors: Sequence[Tensor]) -> ReadBack:
        return _PinnedReadBack(tensors)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def memory_use(self) -> tuple[int, int]:
        return torch.cuda.memory_reserved(self.torch_device), self._capacity

    @cached_property
    def _capacity(self) -> int:
        """Not taken from `_memory`, whose free bytes must be read just before the first model."""
        return torch.cuda.mem_get_info(self.torch_device)[1]

    def release_memory(self) -> None:
        super().release_memory()
        internals.empty_caches(keep_workspaces=bool(self._recorders))

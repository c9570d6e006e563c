"""Opens a rank's device, and imports the parts of a platform that only some models need."""

import threading
from collections.abc import Mapping
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from server.core.buffer import B
from server.core.device import Device

_OPTIONAL_PARTS = {
    "cuda_context": "server.platforms.cuda.driver:create_context",
    "triton_kernels": "server.platforms.cuda.triton_kernels:TritonKernels",
    "triton_hybrid": "server.platforms.cuda.kernels.delta_net:TritonHybrid",
    "native_hybrid": "server.platforms.cpu.hybrid:NativeHybrid",
    "native_experts": "server.platforms.cpu.experts:NativeExperts",
    # For images.
    "torch_vision": "server.platforms.torch_ops.vision:TorchImageKernels",
    "native_vision": "server.platforms.cpu.vision:NativeImageKernels",
    # For adapters.
    "torch_lora": "server.platforms.torch_ops.lora:TorchLora",
    "native_lora": "server.platforms.cpu.lora:NativeLora",
    "native_expert_lora": "server.platforms.cpu.lora:NativeExpertLora",
    "triton_lora": "server.platforms.cuda.kernels.lora:TritonLora",
    "triton_expert_lora": "server.platforms.cuda.kernels.lora_experts:add_expert_lora",
    # For a quantized checkpoint.
    "torch_packed": "server.platforms.torch_ops.packed:TorchPackedKernels",
    "native_packed": "server.platforms.cpu.packed:NativePackedKernels",
    "triton_packed": "server.platforms.cuda.packed:TritonPackedKernels",
    "cuda_fp8": "server.platforms.cuda.fp8:Fp8Kernels",
    "triton_quantize_fp8": "server.platforms.cuda.kernels.quantize:quantize_fp8",
    # For a kernel that is not in the cache.
    "cuda_compiler": "server.platforms.cuda.compiler:compile_binaries",
    # Imports Triton, which `torch_native` does without.
    "triton_selector": "server.platforms.cuda.selector:TritonSelector",
    "offline_compiler": "server.platforms.cuda.offline:OfflineCompiler",
    # The parts of the CPU platform that import torch.
    "cpu_collectives": "server.platforms.cpu.collectives:StreamGroup",
    "cpu_sdpa": "server.platforms.cpu.sdpa:HostSdpaAttention",
    "cpu_fallback": "server.platforms.cpu.fallback:FallbackDevice",
}


def import_optional(name: str) -> Any:
    return resolve_name(_OPTIONAL_PARTS[name])


class DeviceOptions(NamedTuple):
    attention_backend: str
    rank: int = 0
    tp_size: int = 1
    base_gpu_id: int = 0
    dequantize: bool = False  # even the weights that the device could use as they are stored
    nnodes: int = 1

    @property
    def local_size(self) -> int:
        return self.tp_size // self.nnodes

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size


class SingleRank:
    """The `ProcessGroup` of a rank that has no peers."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.facts: Mapping[str, str] = {}

    def connect(self, port: int, listener: int | None) -> None:
        """Do nothing, since there is no other rank to wait for."""

    def all_reduce(self, x: B) -> B:
        return x

    def all_reduce_min(self, value: int) -> int:
        return value

    def all_gather_columns(self, x: B, total: int) -> B:
        return x


def prepare_device(platform: str, index: int) -> None:
    """Do what needs no settings. On CUDA that is to import torch, and to create the context."""
    if platform == "cuda":
        threading.Thread(target=import_optional("cuda_context"), args=(index,), daemon=True).start()
    import_platform(platform)


def import_platform(platform: str) -> ModuleType:
    return import_module(f"server.platforms.{platform}.device")


def open_device(platform: str, options: DeviceOptions) -> Device:
    device: Device = import_platform(platform).open_device(options)
    return device

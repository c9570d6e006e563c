"""CPU devices with other kernels than the fastest."""

from server.platforms.cpu.device import CpuDevice
from server.platforms.cpu.fallback import FallbackDevice
from server.platforms.cpu.library import Library
from server.platforms.device import DeviceOptions
from server.platforms.torch_ops.kernels import TorchKernels
from tests.support.fake_graph import FakeRecorder


class TorchDevice(FallbackDevice):
    """The CPU, with some of CUDA's parts in place of its own."""

    canary_tokens, tolerance = 3, 0.02

    def __init__(self, kernels=TorchKernels, *, graphs=False):
        super().__init__(DeviceOptions("torch_native"))
        self.kernels = lambda dtype: kernels()
        self.recorder = lambda: FakeRecorder() if graphs else None


def device_with(kernels):
    """`kernels` is an instruction set, "torch_native" or "unbuilt"."""
    if kernels == "unbuilt":
        return FallbackDevice(DeviceOptions("native"))
    if kernels == "torch_native":
        return CpuDevice(DeviceOptions(kernels), Library("plain"), 2)
    return CpuDevice(DeviceOptions("native"), Library(kernels), 2)

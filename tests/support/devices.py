"""The CPU, with some of CUDA's parts in place of its own."""

from server.platforms.cpu.device import CpuDevice
from server.platforms.device import DeviceOptions
from server.platforms.torch_ops.kernels import TorchKernels
from tests.support.fake_graph import FakeRecorder


class TorchDevice(CpuDevice):
    canary_tokens = 3

    def __init__(self, kernels=TorchKernels, *, graphs=False):
        super().__init__(DeviceOptions("torch_native"), None, 1)
        self.kernels = lambda dtype: kernels()
        self.recorder = lambda: FakeRecorder() if graphs else None

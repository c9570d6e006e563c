"""The CPU, with some of CUDA's parts in place of its own."""

from server.platforms.cpu.fallback import FallbackDevice
from server.platforms.device import DeviceOptions
from server.platforms.torch_ops.kernels import TorchKernels
from tests.support.fake_graph import FakeRecorder


class TorchDevice(FallbackDevice):
    canary_tokens = 3

    def __init__(self, kernels=TorchKernels, *, graphs=False):
        super().__init__(DeviceOptions("torch_native"))
        self.kernels = lambda dtype: kernels()
        self.recorder = lambda: FakeRecorder() if graphs else None

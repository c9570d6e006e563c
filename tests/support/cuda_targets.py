"""Where a kernel runs in a test: in Triton's interpreter, or in a graph on a GPU."""

import functools
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def interpreter_process():
    """Start a separate process, because Triton selects its interpreter at import time."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_interpreter)


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    from server.platforms.cuda.launch import Kernel

    jit = functools.cache(triton.jit)
    Kernel.__getitem__ = lambda kernel, grid: jit(kernel.function)[grid]
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the NaNs that tests plant
    from tests.support import interpreter  # imports Triton, so it must follow the variable

    interpreter.repair()


class Target:
    device, capability = "cpu", (9, 0)

    def __init__(self, dtype):
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def int32(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def assert_close(self, actual, expected):
        assert actual.dtype == self.dtype
        tolerance = TOLERANCE[self.dtype]
        torch.testing.assert_close(
            actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance
        )


class Interpreter(Target):
    def __init__(self, dtype, process):
        super().__init__(dtype)
        self.process = process

    def run(self, kernel, *args):
        """torch sends tensors as shared memory, so strides and writes in place carry over."""
        return self.process.submit(kernel, *args).result()


class Gpu(Target):
    device = "cuda"

    @property
    def capability(self):
        return torch.cuda.get_device_capability()

    def run(self, kernel, *args):
        """Run as the engine does: once to compile, and then captured and replayed."""
        inputs = [(arg, arg.clone()) for arg in args if isinstance(arg, torch.Tensor)]
        kernel(*args)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = kernel(*args)
        for tensor, original in inputs:
            tensor.copy_(original)
        graph.replay()
        torch.cuda.synchronize()
        return result

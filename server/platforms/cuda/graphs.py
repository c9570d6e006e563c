"""Records steps as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from server.core.kernels import Graph


class CudaRecorder:
    """`torch.cuda.graph` would synchronize the device, and so wait for weights still loading.

    A graph leaves nothing in the shared pool when it ends, so graphs may run in any order. They
    must be freed together: torch frees the stream's cuBLAS workspace with any one of them.
    """

    pads = True
    tolerance = 0.5  # NCCL and cuBLAS may sum in another order; see docs/internals/gpu.md

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """No other recorder that is alive may have that stream."""
        self.stream = stream
        self._pool = torch.cuda.graph_pool_handle()
        # By width and type. The first graph of a model, or of its draft, is the largest.
        self._outputs: dict[tuple[int, torch.dtype], Tensor] = {}

    def record(self, step: Callable[[], Tensor]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            with AddressTracer() as tracer:
                result = step()  # compiles kernels, and makes this stream's cuBLAS workspace
            if (kind := (result.shape[1], result.dtype)) not in self._outputs:
                self._outputs[kind] = result.new_empty(result.shape)
            output = self._outputs[kind][: len(result)]
            self.stream.synchronize()
            # Only this thread is held to capture's rules: commit goes on in others.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            gc.disable()  # freeing an old graph now would invalidate this one
            try:
                output.copy_(step())
            finally:
                gc.enable()
                graph.capture_end()

        def replay(rows: int) -> Tensor:
            graph.replay()
            return output[:rows]

        return Graph(replay, frozenset(tracer.addresses))


class AddressTracer(TorchFunctionMode):
    """Notes each tensor that a step uses and did not make. CUDA does not tell what a graph holds.

    It sees Triton's launches too, since they ask each argument for its `data_ptr`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()
        self._is_own: dict[int, bool] = {}  # by the address of a storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _tensors((args, kwargs)):
            if not self._is_own.setdefault(tensor.untyped_storage().data_ptr(), False):
                self.addresses.add(tensor.data_ptr())
        result = func(*args, **kwargs or {})
        for tensor in _tensors(result):
            self._is_own.setdefault(tensor.untyped_storage().data_ptr(), True)
        return result


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.numel():
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)

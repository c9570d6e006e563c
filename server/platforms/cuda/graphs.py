"""CUDA's `Recorder`, which captures decode steps as CUDA graphs."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from server.core.kernels import Graph

_METADATA = (int, torch.dtype, torch.Size)


class CudaRecorder:
    """Avoids `torch.cuda.graph`, which synchronizes the device and so would wait for the weights.

    A graph leaves nothing in the shared memory pool, so graphs may replay in any order. They must
    be freed together, because torch frees the stream's cuBLAS workspace with any one of them.
    """

    pads = True
    is_exact = False  # NCCL and cuBLAS may sum in another order; see docs/internals/gpu.md

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """No other live recorder may use `stream`."""
        self.stream = stream
        self._pool = torch.cuda.graph_pool_handle()
        # By width and dtype. The first graph of a model or of its draft is the largest.
        self._outputs: dict[tuple[int, torch.dtype], Tensor] = {}

    def record(self, step: Callable[[], Tensor]) -> Graph[Tensor]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = step()  # cuBLAS and NCCL set themselves up for this stream and this size
            if (kind := (result.shape[1], result.dtype)) not in self._outputs:
                self._outputs[kind] = result.new_empty(result.shape)
            output = self._outputs[kind][: len(result)]
            self.stream.synchronize()
            # Only this thread must obey capture's rules, since commit continues in others.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            gc.disable()  # freeing an old graph now would invalidate this one
            try:
                with AddressTracer() as tracer:
                    result = step()
                output.copy_(result)
                del result
            finally:
                gc.enable()
                graph.capture_end()

        return Graph(partial(_replay, graph, output), frozenset(tracer.addresses))


def _replay(graph: "torch.cuda.CUDAGraph", output: Tensor, rows: int) -> Tensor:
    graph.replay()
    return output[:rows]


class AddressTracer(TorchFunctionMode):
    """Collects the address of each tensor that a step uses and did not create.

    CUDA cannot report what a graph refers to, so this watches the capture itself. Our own kernels
    are traced too, because a launch calls `data_ptr` on each argument.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()
        self._is_temporary: dict[int, bool] = {}  # by the address of a storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        # Most calls ask for a shape or a dtype, and give a graph no address.
        if isinstance(result, _METADATA) and func is not Tensor.data_ptr:
            return result
        for tensor in _tensors((*args, *kwargs.values()) if kwargs else args):
            if not self._is_temporary.setdefault(tensor.untyped_storage().data_ptr(), False):
                self.addresses.add(tensor.data_ptr())
        for tensor in _tensors((result,)):
            self._is_temporary.setdefault(tensor.untyped_storage().data_ptr(), True)
        return result


def _tensors(values: Iterable[object]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _tensors(value)
        elif isinstance(value, Tensor) and value.numel():
            tensors.append(value)
    return tensors

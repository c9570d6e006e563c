"""A graph for the CPU that behaves as CUDA's does.

It records operators once, freezes every Python value, replays on the storage that it recorded,
whatever the tensors point to by then, and rejects a read back to the host.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from server.core.kernels import Graph
from server.platforms.cuda.graphs import AddressTracer

HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}


class RejectHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in HOST_READS:
            raise RuntimeError(f"{function.__name__} is not permitted when stream is capturing")
        return function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        node = tree_map_only(torch.Tensor, address, (args, kwargs or {}, result))
        self.nodes.append((operator, *node))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.nodes:
            result = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def address(tensor):
    """Another tensor on the same memory, which no later change to the first can move."""
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class FakeRecorder:
    pads, is_exact = True, False

    def record(self, step):
        with AddressTracer() as tracer:
            step()
        with RejectHostReads(), Recording() as recording:
            output = step()

        def replay(rows):
            recording.replay()
            return output[:rows]

        return Graph(replay, frozenset(tracer.addresses))

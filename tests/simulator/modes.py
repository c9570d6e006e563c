"""Torch modes that make tagged CPU tensors behave like CUDA's. Each thread enters its own."""

import functools
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulator.ordering import Fault, block_of, device_of, poison, tensors_in, unobserved
from tests.simulator.streams import Operator

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Placement(TorchFunctionMode):
    """Intercepts calls that name or query a device, before torch looks for CUDA."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if args and isinstance(args[0], Tensor) and (method := getattr(self, f"on_{name}", None)):
            return method(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            with unobserved():
                return self._gpu.allocate(func(*args, **kwargs), None)
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type == "meta":
            return func(*args, **kwargs)
        index = self._index(kwargs["device"])
        if func in _FROM_DATA:
            return self._move(func(*args, **kwargs | {"device": None}), index)
        with self._placing(index):
            return func(*args, **kwargs | {"device": "cpu"})

    def on_device(self, tensor):
        index = device_of(tensor)
        return tensor.device if index is None else torch.device("cuda", index)

    def on_is_cuda(self, tensor):
        return device_of(tensor) is not None

    def on_is_cpu(self, tensor):
        return device_of(tensor) is None

    def on_is_pinned(self, tensor):
        return block_of(tensor) is not None and device_of(tensor) is None

    def on_pin_memory(self, tensor):
        return self._gpu.allocate(tensor.clone(), None)

    def on_to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = self.on_device(args[0])
        if device is None or (index := self._index(device)) == device_of(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        return self._move(tensor.to(dtype or tensor.dtype), index, non_blocking)

    def on_cpu(self, tensor):
        return self.on_to(tensor, "cpu")

    def on_cuda(self, tensor, non_blocking=False):
        return self.on_to(tensor, "cuda", non_blocking=non_blocking)

    def on_new_tensor(self, tensor, data, dtype=None):
        return self._move(torch.tensor(data, dtype=dtype or tensor.dtype), device_of(tensor))

    def on_tolist(self, tensor):
        host = self._move(tensor, None)
        self._gpu.access_from_host("tolist", host, False)
        return host.tolist()

    def on_numpy(self, tensor):
        if device_of(tensor) is not None:
            raise Fault("a tensor on the device cannot be viewed by NumPy")
        self._gpu.access_from_host("NumPy", tensor, False)
        return tensor.numpy()

    def _index(self, device):
        return self._gpu.index(device) if torch.device(device).type == "cuda" else None

    def _move(self, tensor, index, non_blocking=False):
        if device_of(tensor) == index:
            return tensor
        with self._placing(index):
            moved = torch.empty_like(tensor)
        if index is None and non_blocking:
            self._gpu.allocate(moved, None)
        return moved.copy_(tensor, non_blocking)

    @contextmanager
    def _placing(self, index):
        self._gpu.thread.placing = (index,)
        try:
            yield
        finally:
            self._gpu.thread.placing = ()


class Operators(TorchDispatchMode):
    """Sends each operator on device tensors to a stream, under CUDA's rules."""

    def __init__(self, gpu, replacements):
        super().__init__()
        self._gpu, self._replacements = gpu, replacements

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator imports Dynamo, which takes seconds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        tensors = list(tensors_in((args, kwargs)))
        if not gpu.thread.placing and not any(map(block_of, tensors)):
            return func(*args, **kwargs)
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        devices = {device_of(tensor) for tensor in tensors} - {None}
        device = gpu.thread.placing[0] if gpu.thread.placing else min(devices, default=None)
        if func.overloadpacket in _EMPTY:
            return self._empty(func(*args, **kwargs), device)
        if func is aten.copy_.default and len(devices) == 1 and None in map(device_of, tensors):
            return gpu.copy(*tensors, any(args[2:]) or kwargs.get("non_blocking", False))
        written = _written(func, args, kwargs)
        if device is None:
            for tensor in tensors:
                gpu.access_from_host(
                    f"{func} on the host", tensor, any(tensor is w for w in written)
                )
            return func(*args, **kwargs)
        reads_values = _READS_VALUES.intersection(func.tags) and not kwargs.get("output_size")
        if func.overloadpacket in _INDEXING:
            args, reads_values = self._index(device, *args)
            tensors = tensors_in((args, kwargs))
        for tensor in tensors:
            is_scalar = not tensor.dim() and not any(tensor is output for output in written)
            if device_of(tensor) != device and not (is_scalar and device_of(tensor) is None):
                raise Fault(f"{func} expected all tensors to be on the same device")
        if reads_values:
            gpu.block(str(func))
        operator = Operator(self._replacements.get(func, func))
        result = gpu.launch(str(func), device, operator, args, kwargs, written)
        if reads_values:
            gpu.count_copy(is_upload=False)
            gpu.wait(gpu.current_stream(device).clock)
        return result

    def _empty(self, tensor, device):
        if device is not None:
            poison(self._gpu.allocate(tensor, device))
            if capture := self._gpu.current_stream(device).capture:
                capture.own(tensor)
        return tensor

    def _index(self, device, tensor, indices, *rest):
        """Follow torch: upload an index that is on the host, and read a mask back to count it."""

        def uploaded(index):
            if index is None or device_of(index) is not None:
                return index
            return self._gpu.copy(self._empty(torch.empty_like(index), device), index, False)

        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        return (tensor, [uploaded(index) for index in indices], *rest), has_mask


@functools.cache
def _is_composite(func):
    """Detect operators that inference mode does not decompose, which would hide their copies."""
    has_kernel = func.has_kernel_for_dispatch_key
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


@functools.cache
def _written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [(i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def _written(func, args, kwargs):
    values = [args[i] if i < len(args) else kwargs[name] for i, name in _written_arguments(func)]
    return list(tensors_in(values))

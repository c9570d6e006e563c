"""Importing this makes torch look like an H100's, on which bulk work takes no time.

Tensors are in host memory that is never touched, so it reads as zeros, like a sparse checkpoint.
Operators on small tensors still run, and cost the host about as much as a launch would. A dispatch
mode, such as the simulator's, would cost several times what is being measured.
"""

import math
import mmap
import os

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

SMALL = 4096  # elements
_empty, _zeros = torch.empty, torch.zeros


class TorchWithoutCuda:
    """Stands in for `torch` in the module that names the device."""

    def device(self, *names):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


class Idle:
    """A stream, an event, a graph, or the context that selects a stream."""

    def __init__(self, *args, **kwargs):
        pass

    record = synchronize = wait_stream = wait_event = replay = __init__
    capture_begin = capture_end = __enter__ = __exit__ = __init__


def _allocate(*shape, dtype=None, device=None, pin_memory=False):
    """Return zeros for the device or for pinned memory, without touching a large tensor's pages."""
    sizes = shape if isinstance(shape[0], int) else shape[0]
    if (count := math.prod(sizes)) <= SMALL:
        return _zeros(sizes, dtype=dtype)
    dtype = dtype or torch.float32
    memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(sizes)


def _empty_or_allocate(*shape, **options):
    is_for_gpu = options.get("device") or options.get("pin_memory")
    return (_allocate if is_for_gpu else _empty)(*shape, **options)


def _replace(owner, name, stub):
    """Call `stub` in place of an operator. A torch function mode sees one call, as it would."""
    real = getattr(owner, name)

    def operator(*args, **kwargs):
        if has_torch_function(
            tensors := args[0] if isinstance(args[0], list | tuple) else args[:1]
        ):
            return handle_torch_function(operator, tensors, *args, **kwargs)
        return stub(real, *args, **kwargs)

    setattr(owner, name, operator)


def _copy(real, target, source, non_blocking=False):
    """Copy only what the host reads: small tensors, and a step's indices on their way up."""
    is_needed = target.numel() <= SMALL or target.dtype == torch.int32
    return real(target, source) if is_needed and not non_blocking else target


def _in_place(real, x, *args):
    return x


def _elementwise(real, x, *args):
    return real(x, *args) if x.numel() <= SMALL else torch.empty_like(x)


def _to_float32(real, x):
    return real(x) if x.numel() <= SMALL else _empty(x.shape)


def _reduce(real, x, *args, **kwargs):
    if x.numel() > SMALL:
        x = x.new_zeros((len(x) if args or kwargs else 1, 2))
    return real(x, *args, **kwargs)


def _linear(real, x, weight, bias=None):
    return x.new_empty((x.shape[0], weight.shape[0]))


def _select_rows(real, x, dimension, rows):
    if x.numel() <= SMALL or not x.is_floating_point():
        return real(x, dimension, rows)
    return x.new_empty((*x.shape[:dimension], len(rows), *x.shape[dimension + 1 :]))


def _cat(real, tensors, dim=0):
    first = tensors[0]
    if dim or first.numel() * len(tensors) <= SMALL or not first.is_floating_point():
        return real(tensors, dim)
    shape = (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:])
    # The content check joins many samples of the weights, and compares them with the files.
    return first.new_empty(shape) if first.numel() > SMALL * 4 else first.new_zeros(shape)


def _read(descriptor, buffers, offset, real=os.preadv):
    size = len(buffers[0])
    return real(descriptor, buffers, offset) if size <= 4 * SMALL else size


os.preadv = _read
_replace(Tensor, "copy_", _copy)
_replace(Tensor, "float", _to_float32)
_replace(Tensor, "index_select", _select_rows)
_replace(torch, "aminmax", _reduce)
_replace(torch, "cat", _cat)
_replace(torch.nn.functional, "linear", _linear)
for _name in ("fill_", "masked_fill_"):
    _replace(Tensor, _name, _in_place)
for _name in ("__sub__", "cos", "sin"):
    _replace(Tensor, _name, _elementwise)
for _name in ("argmax", "max", "std", "sum"):
    _replace(Tensor, _name, _reduce)
Tensor.is_cuda = True
torch.empty, torch.zeros = _empty_or_allocate, _allocate
torch._C._cuda_getCurrentRawStream = abs
vars(torch.cuda).update(
    dict.fromkeys(("Stream", "Event", "CUDAGraph", "stream", "current_stream"), Idle),
    **dict.fromkeys(("set_device", "synchronize", "graph_pool_handle"), Idle),
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_arch_list=lambda: ["sm_90"],
    get_device_name=lambda device=None: "Stub",
    get_device_capability=lambda device=None: (9, 0),
    mem_get_info=lambda device=None: (80 << 30, 80 << 30),
)

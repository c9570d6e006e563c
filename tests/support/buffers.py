"""Lets a test that is written with tensors call code that takes the CPU's own buffers."""

from dataclasses import fields, is_dataclass, replace

import torch

from server.core.buffer import dtype_name
from server.platforms.cpu.buffer import HostBuffer
from server.platforms.torch_ops.buffers import as_tensor


def _map(convert, value):
    """Apply `convert` to the leaves of lists, tuples, dictionaries and dataclasses."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_map(convert, item) for item in value))
    if type(value) in (list, tuple):
        return type(value)(_map(convert, item) for item in value)
    if type(value) is dict:
        return {key: _map(convert, item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value)]
        return replace(value, **{name: _map(convert, getattr(value, name)) for name in names})
    return convert(value)


def _leaf_to_buffer(value):
    if not isinstance(value, torch.Tensor):
        return value
    layout = tuple(value.shape), value.stride()
    return HostBuffer(value, value.data_ptr(), dtype_name(value), *layout)


def to_buffers(value):
    """View each tensor in `value` as a `HostBuffer`."""
    return _map(_leaf_to_buffer, value)


def to_tensors(value):
    """View each `HostBuffer` in `value` as a tensor."""
    return _map(lambda leaf: as_tensor(leaf) if isinstance(leaf, HostBuffer) else leaf, value)


class WithTensors:
    """Wraps an object of the CPU platform, so that its methods take and return tensors."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return _wrap(getattr(self._wrapped, name))

    def __call__(self, *args, **kwargs):
        return _wrap(self._wrapped(*to_buffers(args), **to_buffers(kwargs)))


def _wrap(value):
    if isinstance(value, HostBuffer | tuple | list | dict):
        return to_tensors(value)
    is_ours = type(value).__module__.startswith("server.platforms.cpu")
    return WithTensors(value) if is_ours or callable(value) else value

"""Tracks where each tensor lives, and whether streams and events order the accesses to it.

Work runs immediately, so values are always those of a correct program. Vector clocks, one per
stream and one for the host, record what CUDA would guarantee. An access that they do not order is a
fault, however the threads happen to run.
"""

import threading
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Fault(Exception):
    """Something that CUDA refuses, or whose result it leaves undefined."""


class Clock(dict):
    """A vector clock: for each stream, how much of its work is known to have finished."""

    def join(self, other):
        for stream, tick in other.items():
            if tick > self.get(stream, 0):
                self[stream] = tick


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool
    role: str | None

    def conflicts_with(self, other):
        overlaps = self.start < other.stop and other.start < self.stop
        # One race is intended: warm-up runs on weights that are still loading.
        is_intended = {self.role, other.role} == {"warm-up", "commit"}
        return overlaps and (self.writes or other.writes) and not is_intended


class Block:
    """The tag of a storage that is on a device, or pinned if `device` is None."""

    def __init__(self, device):
        self.device = device
        self.accesses = defaultdict(dict)  # stream -> access -> (last tick, operation name)

    def check(self, access, clock, name):
        for stream, accesses in self.accesses.items():
            known = clock.get(stream, 0)
            if stream.clock[stream] <= known:
                continue
            for earlier, (tick, other) in accesses.items():
                if tick > known and access.conflicts_with(earlier):
                    raise Fault(f"race: nothing makes {name} wait for {other} on {stream}")


@contextmanager
def unobserved():
    """Bypass the modes, for the simulator's own tensor operations."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated", None)


def device_of(tensor):
    """Return the index of a tensor's GPU, or None if it is on the host."""
    block = block_of(tensor)
    return None if block is None else block.device


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def access_to(tensor, writes, role):
    size = tensor.element_size()
    start = tensor.storage_offset() * size
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Access(start, start + (last + 1) * size, writes, role)


def poison(tensor):
    """Fill a tensor's storage with ones: NaN in any floating dtype, and -1 in any signed one."""
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0xFF)


class ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}  # each device's current stream, if not its default
        self.placing = ()  # while a call names a device: (its index, or None for the host)
        self.role = "commit" if threading.current_thread().name.startswith("commit") else None

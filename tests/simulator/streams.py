"""Simulated versions of `torch.cuda`'s Stream, Event and CUDAGraph."""

import threading
import time
import weakref
from typing import NamedTuple

import torch

from tests.simulator.ordering import Clock, Fault, block_of, poison, tensors_in, unobserved

_LISTS = (list, tuple)


class Stream:
    def __init__(self, gpu, device=None):
        self._gpu = gpu
        self.device = device if isinstance(device, int) else gpu.index(device)
        self.clock = Clock({self: 0})
        self.capture = None
        self._name = f"stream {len(gpu.streams)}"
        gpu.streams.append(self)

    def __repr__(self):
        return self._name

    def advance(self):
        self.clock.join(self._gpu.host)
        self.clock[self] += 1

    def wait_stream(self, other):
        with self._gpu.lock:
            self.clock.join(other.clock)

    def wait_event(self, event):
        with self._gpu.lock:
            self.clock.join(event.clock)

    def synchronize(self):
        self._gpu.block("Stream.synchronize")
        self._gpu.wait(self.clock)


class Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self._gpu, self.clock = gpu, Clock()

    def record(self, stream=None):
        with self._gpu.lock:
            self.clock = Clock((stream or self._gpu.current_stream()).clock)
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        if not end.query():
            raise Fault("both events must have completed before their times are compared")
        return (end._recorded_at - self._recorded_at) * 1e3

    def query(self):
        """Assume the slowest possible device: nothing finishes until the host waits for it."""
        return all(self._gpu.host.get(stream, 0) >= tick for stream, tick in self.clock.items())

    def synchronize(self):
        self._gpu.block("Event.synchronize")
        self._gpu.wait(self.clock)


class Pointer:
    """A graph's reference to a tensor: its address and layout, without keeping it alive."""

    def __init__(self, tensor):
        if block_of(tensor) is None:  # a host scalar, which a kernel takes by value
            self._value = tensor = tensor.clone()
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise Fault("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    """Capture freezes Python values, and writes nothing outside the graph's private memory."""

    def __init__(self, gpu):
        self._gpu, self._nodes = gpu, []
        self._private = {}  # the graph's private memory, by block

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = self._gpu.current_stream()
        if self._stream in self._gpu.default_streams:
            raise Fault("graphs must be captured on a stream other than the default")
        self._thread = None if capture_error_mode == "global" else threading.current_thread()
        self._stream.capture = self

    def binds_this_thread(self):
        return self._thread in (None, threading.current_thread())

    def own(self, tensor):
        self._private[block_of(tensor)] = tensor.new_empty(0).set_(tensor.untyped_storage())

    def add(self, name, device, function, args, kwargs, written):
        """Capture work. A torch operator also runs, for its result, if it writes only privately."""
        if not isinstance(function, Operator):
            result = None
        elif all(block_of(tensor) in self._private for tensor in written):
            result = function(*args, **kwargs)
        else:
            result = written[0] if len(written) == 1 else tuple(written)
        for tensor in tensors_in(result):
            if block_of(tensor) is None:
                self.own(self._gpu.allocate(tensor, device))
        node = _replace(torch.Tensor, Pointer, (args, kwargs, written, list(tensors_in(result))))
        self._nodes.append((name, function, node))
        return result

    def capture_end(self):
        self._stream.capture = None
        with unobserved():
            for tensor in self._private.values():
                poison(tensor)

    def outside_addresses(self):
        """Return the addresses of the tensors that the graph uses and does not own."""
        with unobserved():
            used = tensors_in([_replace(Pointer, Pointer.tensor, n) for _, _, n in self._nodes])
            return {
                tensor.data_ptr()
                for tensor in used
                if block_of(tensor) not in {None, *self._private}
            }

    def replay(self):
        gpu = self._gpu
        gpu.refuse_in_capture("a replay")
        gpu.count_launch("a replay")
        with unobserved():
            for name, function, node in self._nodes:
                *call, results = _replace(Pointer, Pointer.tensor, node)
                fresh = gpu.execute(name, gpu.current_stream(), function, *call)
                for old, new in zip(results, tensors_in(fresh), strict=False):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Operator(NamedTuple):
    """A torch operator. Kernels, copies and collectives differ in that they return nothing."""

    function: object

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def _replace(kind, function, value):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _replace(kind, function, item) for key, item in value.items()}
    return [_replace(kind, function, item) for item in value] if type(value) in _LISTS else value

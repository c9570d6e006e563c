"""The simulated machine: its memory, the work on its streams, and copies to and from the host."""

import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.simulator.ordering import (
    Block,
    Clock,
    Fault,
    ThreadState,
    access_to,
    block_of,
    device_of,
    tensors_in,
    unobserved,
)
from tests.simulator.streams import Stream


@dataclass
class Counts:
    uploads: int = 0
    read_backs: int = 0
    launches: list[str] = field(default_factory=list)  # a graph replay counts as one launch
    blocking: list[str] = field(default_factory=list)  # each call that makes the host wait


class Gpu:
    def __init__(self, devices, memory):
        self.memory, self.used, self.peak = memory, 0, 0
        self.thread = ThreadState()
        self.lock = threading.RLock()
        self.host = Clock()  # shared by all threads, because their locks are invisible here
        self.streams = []
        self.default_streams = [Stream(self, index) for index in range(devices)]
        self._counts = []
        self._in_flight = []  # (stream, tick, callback for when the host has waited for it)

    @contextmanager
    def counting(self):
        self._counts.append(counts := Counts())
        try:
            yield counts
        finally:
            self._counts.pop()

    def current_stream(self, device=None):
        index = self.index(device)
        return self.thread.streams.get(index) or self.default_streams[index]

    def index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        index = self.thread.device if index is None else index
        if index >= len(self.default_streams):
            raise Fault(f"there is no GPU {index}")
        return index

    def allocate(self, tensor, device):
        """Tag new memory as belonging to `device`, or as pinned if that is None."""
        storage = tensor.untyped_storage()
        if device is None:
            self.refuse_in_capture("pinning memory")
        elif self.used + (size := storage.nbytes()) > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.simulated = block = Block(device)
        if device is not None:
            self.used += size
            self.peak = max(self.peak, self.used)
            weakref.finalize(block, self._free, size).atexit = False
        return tensor

    def _free(self, size):
        self.used -= size

    def launch(self, name, device, function, args, kwargs, written):
        """Run work on the current stream. It reads all its tensors, and writes `written`."""
        stream = self.current_stream(device)
        if stream.capture is not None:
            return stream.capture.add(name, device, function, args, kwargs, written)
        self.refuse_in_capture(f"{name} on another stream")
        self.count_launch(name)
        return self.execute(name, stream, function, args, kwargs, written)

    def count_launch(self, name):
        for counts in self._counts:
            counts.launches.append(name)

    def execute(self, name, stream, function, args, kwargs, written):
        with self.lock:
            stream.advance()
            for tensors, writes in ((tensors_in((args, kwargs)), False), (written, True)):
                for tensor in tensors:
                    self._access(name, stream, tensor, writes)
            result = function(*args, **kwargs)
            for tensor in tensors_in(result):
                if block_of(tensor) is None:
                    self._access(name, stream, self.allocate(tensor, stream.device), True)
            return result

    def _access(self, name, stream, tensor, writes):
        if (block := block_of(tensor)) is not None and tensor.numel():
            access = access_to(tensor, writes, self.thread.role)
            block.check(access, stream.clock, name)
            block.accesses[stream][access] = stream.clock[stream], name

    def access_from_host(self, name, tensor, writes):
        if (block := block_of(tensor)) is not None and tensor.numel():
            with self.lock:
                block.check(access_to(tensor, writes, self.thread.role), self.host, name)

    def copy(self, target, source, non_blocking):
        """Copy between the host and a device, in either direction."""
        is_upload = device_of(target) is not None
        host, on_device = (source, target) if is_upload else (target, source)
        name, device = "an upload" if is_upload else "a read-back", device_of(on_device)
        # torch sends any other tensor through a temporary, which is not pinned.
        is_direct = host.is_contiguous() and (host.dtype, host.shape) == (
            on_device.dtype,
            on_device.shape,
        )
        is_async = non_blocking and is_direct and block_of(host) is not None
        if not is_async:
            self.block(f"{name} of pageable memory" if non_blocking else f"{name} that waits")
        self.launch(name, device, self._copy, (target, source, is_async), {}, [target])
        if not is_async and not (
            non_blocking and is_upload
        ):  # a pageable upload waits only for staging
            self.wait(self.current_stream(device).clock)
        return target

    def _copy(self, target, source, is_async):
        """Also watch the host tensor's values, since NumPy or ctypes can access it unseen."""
        is_upload = device_of(target) is not None
        self.count_copy(is_upload)
        if not is_async or self.thread.role == "warm-up":
            target.copy_(source)
            return
        stream = self.current_stream(device_of(target if is_upload else source))
        values = source.clone(memory_format=torch.contiguous_format)

        def check_source():
            if not torch.equal(_bytes(source), _bytes(values)):
                raise Fault("race: pinned memory was changed before its upload was known to end")

        if is_upload:
            target.copy_(source)
        else:
            _bytes(target).fill_(0xFF)
        on_done = check_source if is_upload else lambda: target.copy_(values)
        self._in_flight.append((stream, stream.clock[stream], on_done))

    def count_copy(self, is_upload):
        for counts in self._counts:
            counts.uploads += is_upload
            counts.read_backs += not is_upload

    def block(self, name):
        """Record a call that blocks the host."""
        self.refuse_in_capture(name)
        for counts in self._counts:
            counts.blocking.append(name)

    def wait(self, clock):
        with self.lock, unobserved():
            self.host.join(clock)
            copies, self._in_flight = self._in_flight, []
            for stream, tick, on_done in copies:
                if tick <= self.host.get(stream, 0):
                    on_done()
                else:
                    self._in_flight.append((stream, tick, on_done))

    def synchronize(self, device=None):
        streams = [stream for stream in self.streams if stream.device == self.index(device)]
        if any(stream.capture for stream in streams):
            raise Fault("synchronizing the device is not permitted while any stream is capturing")
        self.block("torch.cuda.synchronize")
        for stream in streams:
            self.wait(stream.clock)

    def refuse_in_capture(self, name):
        for stream in self.streams:
            if (capture := stream.capture) is not None and capture.binds_this_thread():
                raise Fault(f"{name} is not permitted while a stream is capturing")


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8)

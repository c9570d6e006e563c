"""Puts the simulated machine behind `torch.cuda`, Triton's launches and NCCL."""

import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
import triton

from launcher.worker.loaded_model import LoadedModel
from server.platforms.cuda import launch
from tests.simulator.gpu import Gpu
from tests.simulator.modes import Operators, Placement
from tests.simulator.ordering import Fault, device_of, tensors_in, unobserved
from tests.simulator.stand_ins import STAND_INS
from tests.simulator.stand_ins.fp8 import scaled_mm
from tests.simulator.streams import Event, Graph, Stream


class Simulator(Gpu):
    """An H100 with little memory, for this thread and those that start while it is entered."""

    def __init__(self, *, devices=1, memory=256 << 20, capability=(9, 0), scaled_mm=scaled_mm):
        super().__init__(devices, memory)
        self.capability = capability
        self.variants = set()  # of the kernels that have been loaded
        self._replacements = {torch.ops.aten._scaled_mm.default: scaled_mm}

    def __enter__(self):
        self._stack = stack = ExitStack()
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: len(self.default_streams),
            "get_device_capability": lambda device=None: self.capability,
            "get_device_name": lambda device=None: "Simulated GPU",
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90a", "compute_120"],
            "mem_get_info": lambda device=None: (self.memory - self.used, self.memory),
            "memory_reserved": lambda device=None: self.used,
            "set_device": lambda device: setattr(self.thread, "device", self.index(device)),
            "current_stream": self.current_stream,
            "synchronize": self.synchronize,
            "stream": self._on_stream,
            "Stream": self._bound(Stream),
            "Event": self._bound(Event),
            "CUDAGraph": self._bound(Graph),
            "graph_pool_handle": object,
            "empty_cache": partial(self.refuse_in_capture, "emptying the cache"),
        }
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        for name in ("_cuda_clearCublasWorkspaces", "_host_emptyCache"):  # only in CUDA builds
            stack.enter_context(patch.object(torch._C, name, cuda["empty_cache"], create=True))
        stack.enter_context(patch.object(launch, "load_variants", self._load_variants))
        for owner, name, wrap in (
            (threading.Thread, "start", self._with_modes),
            (LoadedModel, "capture", self._as_warm_up),
            (launch.Kernel, "launch", self._launcher),
            (dist, "init_process_group", _over_gloo),
            (dist, "all_reduce", self._collective),
            (dist, "all_gather", self._collective),
        ):
            stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        stack.enter_context(self._modes())
        return self

    def _bound(self, kind):
        """Return a class, not a partial: a library imported later may write `CUDAGraph | None`."""
        return type(kind.__name__, (), {"__new__": lambda _, *a, **k: kind(self, *a, **k)})

    def __exit__(self, *exception):
        self._stack.close()

    @contextmanager
    def _modes(self):
        with Placement(self), Operators(self, self._replacements):
            yield

    @contextmanager
    def _on_stream(self, stream):
        thread = self.thread
        before = thread.device, thread.streams
        thread.device, thread.streams = stream.device, thread.streams | {stream.device: stream}
        try:
            yield
        finally:
            thread.device, thread.streams = before

    def _with_modes(self, start):
        def start_with_modes(thread):
            thread.run = self._modes()(thread.run)
            start(thread)

        return start_with_modes

    def _as_warm_up(self, capture):
        def capture_as_warm_up(*args, **kwargs):
            self.thread.role = "warm-up"
            try:
                return capture(*args, **kwargs)
            finally:
                self.thread.role = None

        return capture_as_warm_up

    def _load_variants(self, variants):
        self.variants.update(variants)
        return 0

    def _launcher(self, real_launch):
        def launch_stand_in(kernel, grid, *args, **constants):
            if launch._thread.collected is not None:
                return real_launch(kernel, grid, *args, **constants)
            with launch.collect_variants() as variants:  # This also shows the tracer each tensor.
                real_launch(kernel, grid, *args, **constants)
            launch.load_variants(variants)
            name = kernel.function.__name__
            arguments = dict(zip(kernel.parameters, args, strict=False)) | constants
            run, written = STAND_INS[name]
            if triton.knobs.runtime.interpret:

                def run(arguments):
                    triton.jit(kernel.function)[grid](**arguments)

            return self._launch_here(
                name, run, [arguments], {}, [arguments[argument] for argument in written]
            )

        return launch_stand_in

    def _collective(self, function):
        def run(*args, **kwargs):
            function(*args, **kwargs)

        def launch(*args, **kwargs):
            self._launch_here(function.__name__, run, args, kwargs, list(tensors_in(args[0])))

        return launch

    def _launch_here(self, name, function, args, kwargs, written):
        """Launch on the thread's current device, as Triton and NCCL do for any tensors."""
        with unobserved():
            if {device_of(tensor) for tensor in tensors_in(args)} != {self.thread.device}:
                raise Fault(f"{name} was given a tensor that is not on the current device")
            self.launch(name, self.thread.device, function, args, kwargs, written)


def _over_gloo(init_process_group):
    def init(backend, *, device_id, **options):
        assert backend == "nccl" and device_id.type == "cuda"
        init_process_group("gloo", **options)

    return init

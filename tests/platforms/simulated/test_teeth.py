"""Plants mistakes in the real code, and checks that the simulated GPU detects each one."""

import ast
import inspect
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from launcher.worker.stepper import Stepper
from launcher.worker.verification import manifest
from server.core.protocol import Abort
from server.errors import LaunchError
from server.platforms.device import DeviceOptions, open_device
from tests.simulator import CUDA, Fault
from tests.simulator.ordering import block_of
from tests.simulator.streams import Event, Graph, Stream
from tests.support import engine
from tests.support.models import save_model, tiny_model

ROOT = Path(__file__).parents[3]
WAITS = {"synchronize", "wait_stream", "wait_event"}


def every_wait():
    for path in sorted([*ROOT.glob("server/**/*.py"), *ROOT.glob("launcher/**/*.py")]):
        if any(name in (source := path.read_text()) for name in WAITS):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS:
                    yield f"{path.relative_to(ROOT)}:{node.lineno}"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    model = tiny_model(num_hidden_layers=1)
    return engine.plan_for(save_model(model, tmp_path_factory.mktemp("model")))


def run_every_path(plan):
    """Run an upload, a serial start, a request, an abort during prefill, and an update."""
    device = open_device("cuda", DeviceOptions("triton"))
    weight = device.placeholder((4,), "float32", on_host=False)
    uploader = device.uploader(1)
    uploader.upload(lambda staged: staged.fill_(1), weight)
    uploader.wait()
    assert weight.sum() == 4

    loaded = engine.allocate(plan, on=device, **CUDA, cuda_graph_max_bs=1)
    loaded.commit(plan, engine.ignore_progress)
    loaded.capture()
    engine.verify(loaded)
    stepper = Stepper(0, SimpleNamespace(send=lambda message: None), [])
    stepper.attach(loaded, engine.replace(engine.CONFIG, chunked_prefill_size=4))
    stepper.handle(engine.request(0, [1, 2], max_new_tokens=2))
    while stepper.busy:
        stepper.step()
    stepper.handle(engine.request(1, range(20)))
    stepper.step()
    stepper.handle(Abort(1))
    stepper.finish_in_flight()
    loaded.commit(plan, engine.ignore_progress)
    engine.verify(loaded)


def remove_wait(location, monkeypatch):
    def unless_called_from_there(wait):
        def call(*args):
            frames = traceback.walk_stack(inspect.currentframe())
            if not any(f"{f.f_code.co_filename}:{line}".endswith(location) for f, line in frames):
                wait(*args)

        return call

    for owner in (torch.cuda, Stream, Event):
        for name in WAITS & vars(owner).keys():
            monkeypatch.setattr(owner, name, unless_called_from_there(getattr(owner, name)))


def test_with_every_wait_there_is_no_race(plan, simulator):
    with simulator.counting() as counts:
        run_every_path(plan)
    assert "a replay" in counts.launches


@pytest.mark.parametrize("location", list(every_wait()))
def test_without_any_one_wait_there_is_a_race(plan, simulator, location):
    """For a new wait, extend `run_every_path` until it needs it."""
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(Fault, match="race"):
        remove_wait(location, monkeypatch)
        run_every_path(plan)


def tensors_of(loaded):
    """Return the runner's tensors by name, with one name for each allocation."""
    tensors = reversed(list(manifest._tensors(loaded.runner)))
    return dict({block_of(tensor): (name, tensor) for name, tensor in tensors}.values())


def test_any_one_tensor_left_on_the_host_is_refused(plan, simulator):
    loaded = engine.load(plan, **CUDA, cuda_graph_max_bs=1)
    unnoticed = []
    for name, tensor in (tensors := tensors_of(loaded)).items():
        storage = tensor.untyped_storage()
        block, storage.simulated = storage.simulated, None
        try:
            loaded.runner.graphs.capture(1)
            engine.generate(loaded, engine.request(0, [1, 2], presence_penalty=1))
            unnoticed.append(name)
        except Fault as fault:
            assert "device" in str(fault)
        storage.simulated = block
        torch.cuda.synchronize()
    assert len(tensors) > 15 and not unnoticed


def test_any_one_tensor_rebound_after_capture_is_refused(plan, simulator):
    loaded = engine.load(plan, **CUDA, cuda_graph_max_bs=1)
    for tensor in tensors_of(loaded).values():
        original = tensor.detach()
        tensor.set_(tensor.clone())
        with pytest.raises(LaunchError, match="data pointer"):
            loaded.check_storage()
        tensor.set_(original)
    loaded.check_storage()


def test_a_buffer_rebound_before_the_manifest_is_taken_is_refused(plan, simulator):
    loaded = engine.allocate(plan, **CUDA, cuda_graph_max_bs=1)
    graphs = loaded.runner.graphs
    capture, lengths = graphs.capture, graphs.buffers.seq_lens
    graphs.capture = lambda size: (capture(size), lengths.set_(lengths.clone()))
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    with pytest.raises(LaunchError, match="in no tensor of the model"):
        loaded.check_storage()
    with pytest.raises(Fault, match="freed"):
        loaded.check_values()


def test_the_tracer_finds_all_that_a_graph_holds(plan, simulator, monkeypatch):
    graphs, end = [], Graph.capture_end
    monkeypatch.setattr(Graph, "capture_end", lambda graph: (graphs.append(graph), end(graph)))
    loaded = engine.allocate(plan, **CUDA, cuda_graph_max_bs=1, offload_bytes=1 << 20)
    loaded.capture()
    traced = loaded.runner.graphs.captured[1]
    assert graphs[0].outside_addresses() - traced.addresses == {traced.replay(1).data_ptr()}

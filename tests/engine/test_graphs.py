"""The graph runner, on the CPU's graphs and on a fake that behaves as CUDA's do."""

import pytest
import torch

from launcher.worker.verification.scan import scan
from server.engine.graphs import graph_sizes
from server.errors import LaunchError
from tests.support import engine
from tests.support.buffers import to_buffers, to_tensors
from tests.support.devices import TorchDevice
from tests.support.fake_graph import FakeRecorder
from tests.support.models import save_model, tiny_model

pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


def padded():
    return {"on": TorchDevice(graphs=True), "context_length": 128}


@pytest.fixture(params=["native", "padded"])
def options(request):
    return padded() if request.param == "padded" else {}


def scaled(buffer, factor):
    """Return a buffer of the same class, in new memory."""
    tensor = to_tensors(buffer) * factor
    return tensor if isinstance(buffer, torch.Tensor) else to_buffers(tensor)


def graphless(plan):
    return answers(engine.load(plan, cuda_graph_max_bs=0))


def answers(loaded):
    """Five sequences that end at different times, so that the batch shrinks through each size."""
    requests = [engine.request(i, range(i, 9 * i + 1), max_new_tokens=4 + 3 * i) for i in range(5)]
    outputs = [output for each in engine.generate(loaded, *requests) for output in each]
    return torch.tensor([(output.token, output.logprobs.logprob) for output in outputs])


def test_the_fake_graph_freezes_python_values_and_rejects_host_reads():
    x, out, factor = torch.ones(2), torch.zeros(2), [2]
    graph = FakeRecorder().record(lambda: out.copy_(x * factor[0]))
    x += 1
    factor[0] = 100
    graph.replay(2)
    assert out.tolist() == [4, 4]
    for read in (lambda: x.sum().item(), x.tolist, lambda: bool(x[0])):
        with pytest.raises(RuntimeError, match="capturing"):
            FakeRecorder().record(read)


def test_graphs_captured_over_placeholders_serve_the_real_weights(plan, options):
    loaded = engine.load(plan, **options)
    captured, used = loaded.runner.graphs.captured, set()
    for size, graph in captured.items():

        def replay(rows, size=size, graph=graph):
            used.add(size)
            return graph.replay(rows)

        captured[size] = graph._replace(replay=replay)
    torch.testing.assert_close(answers(loaded), graphless(plan), atol=1e-4, rtol=0)
    assert used == ({1, 2, 4, 8} if options else {8})


def test_rebinding_a_weight_gives_stale_results_and_verification_says_so(plan, options):
    loaded = engine.load(plan, **options)
    before = answers(loaded)
    down = loaded.runner.model.layers[1].mlp.down
    down.weight.blocks[0] = scaled(down.weight.blocks[0], 3)
    # With a prompt of one token, every step goes through a graph.
    stale = engine.generate(loaded, engine.request(0, [0], max_new_tokens=4))[0]
    assert [output.token for output in stale] == before[:4, 0].tolist()
    with pytest.raises(LaunchError, match=r"identity check failed for model\.layers\.1\.mlp\.down"):
        loaded.check_storage()
    with pytest.raises(LaunchError, match="graph for batch size 8 gives other logits"):
        loaded.check_values()


def test_a_graph_that_writes_nothing_fails_the_canary(plan, options):
    loaded = engine.load(plan, **options)
    captured = loaded.runner.graphs.captured
    output = captured[8].replay(8).fill_(0)
    captured[8] = captured[8]._replace(replay=lambda rows: output[:rows])
    with pytest.raises(LaunchError, match="graph for batch size 8"):
        loaded.check_values()


@pytest.fixture(scope="module")
def deep_plan(tmp_path_factory):
    folder = save_model(tiny_model(num_hidden_layers=4), tmp_path_factory.mktemp("deep"))
    return engine.plan_for(folder)


def test_the_cpu_reads_the_later_layers_once_and_through_the_graph(deep_plan):
    loaded = engine.load(deep_plan)
    last = loaded.runner.model.layers[-1]
    mlp, last.mlp = last.mlp, None  # an eager step would fail here
    assert loaded.check_values()
    last.mlp = mlp
    mlp.down.weight.blocks[0][0, 0].fill_(torch.nan)
    assert not loaded.check_values()


def test_one_pass_still_finds_a_graph_that_computes_something_else_or_nothing(deep_plan):
    loaded = engine.load(deep_plan)
    down = loaded.runner.model.layers[0].mlp.down
    down.weight.blocks[0] = scaled(down.weight.blocks[0], 1.001)
    with pytest.raises(LaunchError, match="graph for batch size 8 gives other keys and values"):
        loaded.check_values()
    captured = loaded.runner.graphs.captured
    output = captured[8].replay(8).fill_(0)
    captured[8] = captured[8]._replace(replay=lambda rows: output[:rows])
    with pytest.raises(LaunchError, match="graph for batch size 8 gives logits that are not"):
        loaded.check_values()


def test_a_moved_static_buffer_is_refused(plan):
    loaded = engine.load(plan, **padded())  # the CPU's own buffers cannot move
    table = loaded.runner.graphs.buffers.page_table
    table.set_(table.clone())
    with pytest.raises(LaunchError, match=r"graphs\.buffers\.page_table: .* data pointer"):
        loaded.check_storage()


class Slotted:
    __module__ = "server.test"
    __slots__ = ("table",)


def test_a_tensor_is_found_in_a_dict_or_a_slot_and_refused_where_no_name_reaches(plan, options):
    def hide_the_embedding(holder):
        loaded = engine.allocate(plan, **options)
        model, kernels = loaded.runner.model, loaded.runner.model._kernels
        table, embedding = scaled(model.embed, 1), kernels.embedding
        kernels.embedding = lambda tokens, _, first: embedding(tokens, table, first)
        model.extra = holder(table)
        loaded.capture()
        loaded.commit(plan, engine.ignore_progress)
        return loaded, table

    def in_a_slot(table):
        holder = Slotted()
        holder.table = table
        return holder

    for holder in (lambda table: {"table": table}, in_a_slot):
        loaded, table = hide_the_embedding(holder)
        loaded.check_storage()
        loaded.runner.model.extra = holder(scaled(table, 1))
        with pytest.raises(LaunchError, match=r"failed for model\.extra\.table: .* replaced"):
            loaded.check_storage()
    loaded, table = hide_the_embedding(lambda table: None)
    with pytest.raises(LaunchError, match=f"batch size 8: .* address {table.data_ptr():#x}"):
        loaded.check_storage()


def test_deferred_graphs_are_captured_between_steps_and_disturb_nothing(plan):
    loaded = engine.allocate(plan, **padded())
    loaded.capture(defer=True)
    loaded.commit(plan, engine.ignore_progress)
    engine.verify(loaded)
    assert (set(loaded.runner.graphs.captured), loaded.deferred) == ({1, 8}, "capture_rest")
    sample = loaded.runner.sample

    def sample_and_capture(outputs, masks):
        step = sample(outputs, masks)
        if loaded.deferred:
            loaded.capture_next()
        return step

    loaded.runner.sample = sample_and_capture
    torch.testing.assert_close(answers(loaded), graphless(plan), atol=1e-4, rtol=0)
    assert set(loaded.runner.graphs.captured) == {1, 2, 4, 8}


def test_warm_up_on_weights_that_are_not_finite_leaves_no_trace(plan, options):
    loaded = engine.allocate(plan, **options)
    for (block,) in loaded.storage.blocks.values():
        block.fill_(torch.nan)
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    engine.verify(loaded)
    assert answers(loaded).isfinite().all()


def test_new_weights_are_served_by_the_same_graphs(plan, options, tmp_path):
    loaded = engine.load(plan, mapped=not options, **options)
    captured = dict(loaded.runner.graphs.captured)
    other = engine.plan_for(save_model(tiny_model(seed=1), tmp_path))
    scan(other, loaded.layout_of_update(other), loaded.runner.device.ops, 1, engine.ignore_progress)
    loaded.commit(other, engine.ignore_progress, plain_reads=True)
    engine.verify(loaded)
    assert loaded.runner.graphs.captured == captured
    torch.testing.assert_close(answers(loaded), graphless(other), atol=1e-4, rtol=0)


def test_sizes_run_from_the_largest_down():
    assert graph_sizes(20) == [20, 16, 8, 4, 2, 1]
    assert graph_sizes(1) == [1]

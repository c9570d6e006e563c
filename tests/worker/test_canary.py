"""Both sides of the graph check: noise cannot trip it, and stale weights always do."""

import pytest
import torch

from server.core.kernels import Graph
from server.errors import LaunchError
from server.platforms.cuda.device import CudaDevice
from server.platforms.cuda.fp8 import quantize_in_torch
from server.platforms.torch_ops.kernels import TorchKernels
from tests.simulator import CUDA
from tests.support import engine
from tests.support.devices import TorchDevice
from tests.support.editing import to_fp8
from tests.support.models import save_model, tiny_model

pytestmark = pytest.mark.usefixtures("inference_mode")


class Ring(TorchKernels):
    """Sums as four ranks do, in bfloat16. It is its own recorder, whose graphs go the other way."""

    pads, is_exact = True, False

    def __init__(self, hidden_size, through_fp8):
        self._hidden_size, self._through_fp8, self._direction = hidden_size, through_fp8, 1
        self.logits = {}

    def matmul(self, x, blocks, bias):
        (weight,) = blocks
        if self._through_fp8:
            values, scales = quantize_in_torch(x, 1, len(x))
            x = (values.float() * scales).bfloat16()
        ranks = 4 if len(weight) == self._hidden_size else 1
        pairs = zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
        y = sum(
            [(part.float() @ w.float().t()).bfloat16() for part, w in pairs][:: self._direction]
        )
        self.logits[self._direction] = y[-1].float()  # the head's comes last
        return y

    def record(self, step):
        def replay(rows):
            self._direction = -1
            return step()[:rows]

        return Graph(replay, frozenset())


@pytest.mark.parametrize("through_fp8", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_sums_in_another_order_pass(smollm2_folder, through_fp8):
    plan = engine.plan_for(smollm2_folder)
    ring = Ring(plan.config.hidden_size, through_fp8)
    device = TorchDevice(lambda: ring)
    device.tolerance = CudaDevice.tolerance
    device.canary_tokens, device.recorder = CudaDevice.canary_tokens, lambda: ring
    loaded = engine.allocate(plan, on=device, cuda_graph_max_bs=1, max_total_tokens=64)
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    assert loaded.check_values()
    assert (ring.logits[1] - ring.logits[-1]).std() > 0.02 * ring.logits[1].std()


def test_a_graph_that_reads_any_one_placeholder_fails(tmp_path, simulator):
    folder = save_model(tiny_model("qwen3", attention_bias=True, num_hidden_layers=1), tmp_path)
    to_fp8(folder, "compressed-tensors", "channel")
    plan = engine.plan_for(folder)
    loaded = engine.allocate(plan, **CUDA, cuda_graph_max_bs=1)
    loaded.capture()
    tensors = [tensor for (tensor,) in loaded.storage.blocks.values()]
    in_graph = [tensor.detach() for tensor in tensors]
    for tensor in tensors:
        tensor.set_(tensor.clone())
    torch.cuda.synchronize()
    loaded.commit(plan, engine.ignore_progress)
    placeholders = [held.clone() for held in in_graph]
    for held, tensor in zip(in_graph, tensors, strict=True):
        held.copy_(tensor)
    assert loaded.check_values()

    for held, tensor, placeholder in zip(in_graph, tensors, placeholders, strict=True):
        held.copy_(placeholder)
        with pytest.raises(LaunchError, match="not finite, as stale weights would"):
            loaded.check_values()
        held.copy_(tensor)


def test_a_graph_left_on_the_weights_before_a_slight_update_fails(tiny_folder, simulator):
    """No distance between logits could tell this one from noise."""
    loaded = engine.load(engine.plan_for(tiny_folder), **CUDA, cuda_graph_max_bs=1)
    blocks = loaded.runner.model.layers[0].mlp.down.weight.blocks
    blocks[0] = blocks[0] * 1.0001
    with pytest.raises(LaunchError, match=r"identity check failed for model\.layers\.0\.mlp\.down"):
        engine.verify(loaded)


def test_each_row_writes_a_kv_slot_of_its_own(tiny_folder, simulator):
    loaded = engine.load(engine.plan_for(tiny_folder), **CUDA, cuda_graph_max_bs=4)
    loaded._canaries[0].check_graph(4)
    assert len(set(loaded.runner.graphs.buffers.slot_mapping.tolist())) == 4

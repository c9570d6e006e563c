"""Each fault is planted, and the start must be refused by the tensor's name."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.worker import loaded_model
from launcher.worker.weights import commit
from launcher.worker.weights.readers import MappedReader, Reader
from server.errors import LaunchError
from tests.support import engine
from tests.support.buffers import to_tensors
from tests.support.devices import TorchDevice
from tests.support.models import save_model, tiny_model

pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return engine.plan_for(tiny_folder)


def test_a_replaced_parameter(plan):
    loaded = engine.load(plan)
    layer = loaded.runner.model.layers[0]
    layer.mlp_norm = layer.mlp_norm._replace(
        weight=layer.mlp_norm.weight[:]
    )  # the same memory, even
    with pytest.raises(
        LaunchError, match=r"layers\.0\.mlp_norm\.weight: .* replaced by another object"
    ):
        loaded.check_storage()


def move_to_another_device(tensor):
    torch.utils.swap_tensors(tensor, torch.empty_like(tensor, device="meta"))


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("data pointer", lambda t: t.set_(t.clone())),
        ("shape", lambda t: t.as_strided_((32, 64), (64, 1))),
        ("stride", lambda t: t.t_()),
        ("dtype", lambda t: setattr(t, "data", t.view(torch.int32))),
        ("device", move_to_another_device),
        ("storage offset", lambda t: t.as_strided_((63, 64), (64, 1), 64)),
    ],
)
def test_a_change_in_each_storage_property(plan, field, change):
    loaded = engine.load(plan, on=TorchDevice())  # the CPU's own buffers cannot change
    change(loaded.runner.model.layers[1].attention.o.weight.blocks[0])
    with pytest.raises(
        LaunchError, match=rf"layers\.1\.attention\.o\.weight.* its {field} went from"
    ):
        loaded.check_storage()


@pytest.mark.parametrize(
    ("name", "find"),
    [
        ("caches.1", lambda runner: runner.caches[1]),
        ("model.rope.frequencies", lambda runner: runner.model.rope.frequencies),
    ],
)
def test_a_moved_buffer_or_kv_pool(plan, name, find):
    loaded = engine.load(plan, on=TorchDevice())
    tensor = find(loaded.runner)
    tensor.set_(tensor.clone())
    with pytest.raises(LaunchError, match=re.escape(name)):
        loaded.check_storage()


@pytest.mark.parametrize(("copies", "how"), [(0, "never written"), (2, "written twice")])
def test_a_slice_of_a_fused_tensor_not_written_once(plan, monkeypatch, copies, how):
    def transfers(layout, mapped):
        chosen = "model.layers.1.self_attn.k_proj.weight"
        work = [single for merged in commit.transfers(layout) for single in merged.split()]
        return [t for t in work for _ in range(copies if t.pieces[0].source.name == chosen else 1)]

    monkeypatch.setattr(loaded_model, "transfers", transfers)
    with pytest.raises(LaunchError, match=rf"layers\.1\.qkv\.weight: rows 64 to 96 were {how}"):
        engine.load(plan)


@pytest.mark.parametrize("place", [0, -1])
def test_a_piece_corrupted_on_its_way(plan, monkeypatch, place):
    def read(reader, transfer, out):
        Reader.read(reader, transfer, out)
        piece = transfer.pieces[0]
        if piece.source.name == "model.layers.0.mlp.up_proj.weight" and piece.rows[0] == 40:
            to_tensors(out).view(-1)[place] += 1e-3

    monkeypatch.setattr(commit, "TRANSFER_BYTES", 40 * 64 * 4)
    monkeypatch.setattr(MappedReader, "read", read)
    with pytest.raises(LaunchError, match=r"content .* layers\.0\.gate_up.*0\.mlp\.up_proj"):
        engine.load(plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_weight_that_is_not_finite_in_any_tensor(tmp_path, value, dtype):
    model = tiny_model("qwen3", attention_bias=True, num_hidden_layers=1).to(dtype)
    path = save_model(model, tmp_path) / "model.safetensors"
    clean = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in clean:
        broken = clean[name].clone()
        broken.view(-1)[5] = value
        save_file(clean | {name: broken}, path)
        with pytest.raises(LaunchError, match=f"{name} in .*model.safetensors .* not finite"):
            engine.load(engine.plan_for(tmp_path), mapped=True)


def test_a_context_that_the_pool_cannot_hold(plan):
    assert engine.allocate(plan, max_total_tokens=100).allocation.context_length == 96
    with pytest.raises(LaunchError, match="--context-length 200 does not fit the KV pool of 96"):
        engine.allocate(plan, max_total_tokens=100, context_length=200)
    with pytest.raises(LaunchError, match=r"Too little memory.*--max-total-tokens"):
        engine.allocate(plan, max_total_tokens=10**9)


def test_the_identity_check_survives_containers_that_grow_during_it(plan):
    class Growing:
        __module__ = "server.test"

        @property
        def __dict__(self):
            free.append(None)
            by_size[len(by_size)] = None
            return {}

    free = [Growing()]
    loaded, by_size = engine.load(plan), {0: free}
    loaded.runner.extra = by_size
    loaded.check_storage()
    assert (len(free), len(by_size)) == (2, 2)

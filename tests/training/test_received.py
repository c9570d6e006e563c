"""Tensors from a trainer go through the load plan: each kind of model, inside one process."""

import pytest
import torch
from safetensors.torch import load_file

from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.sent import SentPlanner
from launcher.engine_weights import _tensor_file
from launcher.ipc.messages import Receive
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from launcher.worker.trainer import TrainerLink
from server.errors import LaunchError
from tests.simulator import CUDA
from tests.support import engine
from tests.support.editing import edit_config, edit_tensors, to_fp8
from tests.support.int4 import Scheme, to_int4
from tests.support.library_formats import library_quantized
from tests.support.models import reference_logprobs, save_model, tiny_hybrid, tiny_model, tiny_moe

pytestmark = pytest.mark.usefixtures("inference_mode")
TOKENS = list(range(3, 23))


class Rank:
    def __init__(self, folder, dtype="auto", load_format="auto", **config):
        settings = Settings(model_path=str(folder), dtype=dtype, load_format=load_format)
        snapshot = resolve(checkpoint_options(settings))
        self.planner = SentPlanner(snapshot)
        self.loaded = engine.load(snapshot.weights.plan, **{"max_total_tokens": 256} | config)
        self._link = TrainerLink(self.loaded.runner.device, engine.CONFIG)

    def send(self, named_tensors):
        with _tensor_file(named_tensors) as (tensors, source):
            task = Receive((sent := self.planner.plan(tensors)).plan, tensors, source, 1)
            if refusal := self._link.receive(task, self.loaded, engine.ignore_progress):
                raise LaunchError(refusal)
            self._link.commit(self.loaded, engine.ignore_progress)
        engine.verify(self.loaded)
        return sent.pieces

    def assert_is(self, model):
        expected = reference_logprobs(model, TOKENS)
        torch.testing.assert_close(engine.forward(self.loaded, TOKENS), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: tiny_model("qwen2", seed, tie_word_embeddings=True),
        lambda seed: tiny_moe("qwen3_moe", seed),  # whose experts are stored one by one
        lambda seed: tiny_hybrid(seed=seed),
    ],
    ids=["tied", "experts", "hybrid"],
)
def test_a_state_dict_one_tensor_at_a_time(tmp_path, build):
    rank, new = Rank(save_model(build(0), tmp_path), mapped=True), build(1)
    pieces = [rank.send([pair]) for pair in new.state_dict().items()]
    assert set().union(*pieces) == rank.planner.required.keys()
    rank.assert_is(new)


def test_dummy_weights_take_a_checkpoints_tensors(tmp_path):
    folder = save_model(model := tiny_moe("qwen3_moe"), tmp_path)
    rank = Rank(folder, load_format="dummy")
    rank.send({name: x.numpy() for name, x in load_file(folder / "model.safetensors").items()})
    rank.assert_is(model)


def test_a_head_that_is_tied_but_also_stored_follows_the_embedding(tmp_path):
    folder = save_model(tiny_model(), tmp_path)
    edit_config(folder, tie_word_embeddings=True)
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    rank, new = Rank(folder), tiny_model(seed=1, tie_word_embeddings=True)
    rank.send(new.named_parameters())
    rank.assert_is(new)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(
    "quantize",
    [
        lambda folder: to_int4(folder, Scheme("gptq", act_order=True)),
        lambda folder: to_int4(folder, Scheme("gptq")),
        lambda folder: to_fp8(folder, "compressed-tensors", "tensor"),
    ],
    ids=["act-order", "gptq", "fp8"],
)
def test_quantized_tensors_give_what_their_files_give(tmp_path, quantize, dequantize):
    old, new = (save_model(tiny_model(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    quantize(old), quantize(new)
    rank, expected = Rank(old, dequantize=dequantize), Rank(new, dequantize=dequantize)
    rank.send(tensors := load_file(new / "model.safetensors"))
    assert torch.equal(engine.forward(rank.loaded, TOKENS), engine.forward(expected.loaded, TOKENS))
    with pytest.raises(LaunchError, match=r"in the same call|has no weight_scale"):
        rank.send({name: x for name, x in tensors.items() if "scale" not in name})
    if not dequantize:
        with pytest.raises(LaunchError, match="is quantized differently"):
            rank.send(tiny_model().state_dict())


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("preset", ["W8A8", "NVFP4"])
def test_int8_and_nvfp4_tensors(tmp_path, preset, dequantize):
    _, new = (
        library_quantized(tiny_moe("qwen3_moe", seed, moe_intermediate_size=32), folder, preset)
        for seed, folder in enumerate([tmp_path / "old", tmp_path / "new"])
    )
    rank = Rank(tmp_path / "old", dequantize=dequantize, mapped=True)
    rank.send(tensors := load_file(tmp_path / "new" / "model.safetensors"))
    scale = "weight_global_scale" if preset == "NVFP4" else "weight_scale"
    tensors[f"model.layers.1.self_attn.k_proj.{scale}"].fill_(torch.inf)
    with pytest.raises(LaunchError, match=r"k_proj\.weight.* not finite"):
        rank.send(tensors)
    rank.assert_is(new)


def test_experts_in_transposed_stacks(tmp_path):
    old, new = (tiny_moe("qwen3_moe", seed, moe_intermediate_size=32) for seed in (0, 1))
    rank = Rank(save_model(old, tmp_path))
    state = new.state_dict().items()
    rank.send({name: x.mT.contiguous() if x.dim() == 3 else x for name, x in state})
    rank.assert_is(new)


def test_on_a_gpu_with_fp8_and_new_pools(tmp_path, simulator):
    old, new = (save_model(tiny_model(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    to_fp8(old, "compressed-tensors", "tensor"), to_fp8(new, "compressed-tensors", "tensor")
    config = CUDA | {"cuda_graph_max_bs": 1, "max_total_tokens": 1 << 14}
    rank, used = Rank(old, **config), simulator.used
    rank.loaded.replace_pools(has_pools=False)
    rank.loaded.capture()
    assert simulator.used < used / 4
    rank.send(load_file(new / "model.safetensors"))
    rank.loaded.replace_pools(has_pools=True)
    rank.loaded.capture()
    engine.verify(rank.loaded)
    ours, theirs = (
        engine.generate(loaded, engine.request(0, TOKENS))[0]
        for loaded in (rank.loaded, Rank(new, **config).loaded)
    )
    assert [output.logprobs for output in ours] == [output.logprobs for output in theirs]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.norm.wait", torch.ones(64), "no place for model.norm.wait"),
        ("model.norm.weight", torch.ones(32), r"has the shape \[32\], but the model needs \[64\]"),
        ("model.norm.weight", torch.ones(64).int(), "has the type int32"),
        ("model.norm.weight", torch.full((64,), torch.nan), "model.norm.weight .* not finite"),
        ("model.norm.weight", torch.full((64,), -1e5), "not finite .* in float16"),
        ("module.lm_head.weight", torch.ones(270, 64), "given twice"),
    ],
)
def test_a_call_with_one_wrong_tensor_writes_nothing(tiny_folder, name, value, cause):
    rank = Rank(tiny_folder, dtype="float16")
    before = engine.forward(rank.loaded, TOKENS)
    with pytest.raises(LaunchError, match=cause):
        rank.send({"lm_head.weight": torch.ones(270, 64), name: value})
    assert torch.equal(engine.forward(rank.loaded, TOKENS), before)

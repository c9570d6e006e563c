"""A rank's log-probabilities against PEFT's, in batches that mix adapters."""

from contextlib import nullcontext

import pytest
import torch

from server.errors import LaunchError
from server.platforms.cpu.buffer import HostBuffer
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.adapters import RECIPES, assert_as_peft, generate, load, requests_for, tune_all
from tests.support.editing import to_fp8
from tests.support.int4 import to_int4
from tests.support.library_formats import library_quantized
from tests.support.models import save_model, save_multimodal, tiny_hybrid, tiny_model, tiny_moe
from tests.support.packed import SCHEMES

pytestmark = pytest.mark.usefixtures("inference_mode")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [{}, {"slots": 1}, {"cuda_graph_max_bs": 0, "slots": 2}, {"attention_backend": "torch_native"}],
    ids=["graphs", "one-slot", "eager", "torch"],
)
def test_a_mixed_batch(tiny, tiny_folder, tuned, options):
    assert_as_peft(load(tiny_folder, tuned, **options), tiny, tuned)


def test_slots_change_hands_while_a_step_is_in_flight(tiny, tiny_folder, tuned):
    loaded = load(tiny_folder, tuned, 2, on=engine.cpu(asynchronous=True), max_total_tokens=64)
    assert_as_peft(loaded, tiny, tuned)


def test_on_the_simulator(tiny, tiny_folder, tuned):
    with Simulator():
        assert_as_peft(load(tiny_folder, tuned, 2, cuda_graph_max_bs=4, **CUDA), tiny, tuned)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        pytest.param("qwen2", {}, marks=SLOW),
        pytest.param("mistral", {"sliding_window": 5}, marks=SLOW),
    ],
)
def test_other_families(tmp_path, family, overrides):
    with torch.inference_mode(False):
        base = tiny_model(family, **overrides)
    tuned = tune_all(base, tmp_path)
    assert_as_peft(load(save_model(base, tmp_path / "base"), tuned), base, tuned)


@pytest.mark.parametrize("place", ["cpu", pytest.param("simulator", marks=SLOW)])
@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("qwen3_next", marks=SLOW)])
def test_hybrids(tmp_path, family, place):
    """Neither a page nor a snapshot of the state may pass from one adapter to another."""
    with torch.inference_mode(False):
        folder = save_model(base := tiny_hybrid(family), tmp_path / "base")
    recipes = {
        "mixers": {"target_modules": r".*attn\.\w*proj\w*"},
        "head": {"target_modules": ["lm_head", "out_proj"]},
    }
    tuned = tune_all(base, tmp_path, recipes)
    with Simulator() if place == "simulator" else nullcontext():
        options = CUDA | {"cuda_graph_max_bs": 2} if place == "simulator" else {}
        assert_as_peft(load(folder, tuned, 1 + (place == "cpu"), **options), base, tuned, 1e-3)


@SLOW
def test_an_adapter_of_a_multimodal_model_serves_its_text_model(tmp_path):
    from transformers import AutoModelForImageTextToText

    with torch.inference_mode(False):
        folder = save_multimodal(tiny_hybrid(), tmp_path / "base")
        base = AutoModelForImageTextToText.from_pretrained(folder).eval()
    patterns = {"rank_pattern": {"model.language_model.layers.0.linear_attn.in_proj_z": 3}}
    tuned = tune_all(base, tmp_path, {"all": RECIPES["all"] | patterns})
    assert_as_peft(load(folder, tuned), base, tuned, 1e-3)


def test_a_mixture_takes_adapters_on_its_shared_expert_alone(tmp_path):
    with torch.inference_mode(False):
        folder = save_model(base := tiny_moe("qwen2_moe"), tmp_path / "base")
    base.config.model_type = ""  # or PEFT takes any `up_proj` for the routed experts'
    shared = {"target_modules": ["up_proj", "down_proj", "shared_expert_gate", "o_proj"]}
    tuned = tune_all(base, tmp_path, {"shared": shared, "head": RECIPES["head"]})
    assert_as_peft(load(folder, tuned), base, tuned)


@pytest.mark.parametrize(
    "kind",
    ["gptq-act-order", *(pytest.param(k, marks=SLOW) for k in ("awq", "w4a16-zeros", "fp8"))],
)
@pytest.mark.parametrize("place", ["cpu", pytest.param("simulator", marks=SLOW)])
def test_over_a_quantized_base(tmp_path, kind, place):
    """PEFT gets the weights that the quantized ones stand for."""
    with torch.inference_mode(False):
        folder = save_model(base := tiny_model("qwen2"), tmp_path / "base")
        is_fp8 = kind == "fp8"
        base.load_state_dict(
            to_fp8(folder, "fp8", "channel") if is_fp8 else to_int4(folder, SCHEMES[kind])
        )
    tuned, options = tune_all(base, tmp_path), {"require_quantization": True}
    with Simulator() if place == "simulator" else nullcontext():
        options |= CUDA | {"cuda_graph_max_bs": 2} if place == "simulator" else {"mapped": True}
        rounds_inputs = is_fp8 and place == "simulator"  # to 8 bits too
        assert_as_peft(load(folder, tuned, **options), base, tuned, 0.5 if rounds_inputs else 1e-3)


@pytest.mark.parametrize("preset", ["W8A8", "NVFP4"])
def test_over_an_int8_or_nvfp4_base(tmp_path, preset):
    base = library_quantized(tiny_model("qwen2"), folder := tmp_path / "base", preset)
    tuned = tune_all(base, tmp_path)
    assert_as_peft(load(folder, tuned, require_quantization=True), base, tuned, 1e-3)


def test_no_batch_changes_a_bit(tiny_folder, tuned):
    loaded = load(tiny_folder, tuned, dtype="bfloat16")
    requests = requests_for([1, 2, 0, 1, 3, 1])

    def scores(outputs):
        return [(o.token, o.logprobs, o.prompt_logprobs) for o in outputs]

    together = generate(loaded, requests, chunked_prefill_size=256)
    alone = [generate(loaded, [request], chunked_prefill_size=5)[0] for request in requests]
    assert list(map(scores, together)) == list(map(scores, alone))
    plain = engine.load(engine.plan_for(tiny_folder, dtype="bfloat16"))
    assert scores(engine.generate(plain, requests[2])[0]) == scores(together[2])


def test_a_slot_that_reads_back_wrong_is_named(tiny_folder, tuned, monkeypatch):
    cache = load(tiny_folder, tuned, 1).runner.adapters
    copy, slots = HostBuffer.copy_, cache.slots.layers["layers.0.qkv"].a.owner
    monkeypatch.setattr(
        HostBuffer,
        "copy_",
        lambda self, source: self if self.owner is slots else copy(self, source),
    )
    with pytest.raises(LaunchError, match=r"content check failed for layers\.0\..* slot 1"):
        cache.assign_slots([1])


def test_a_stream_of_requests_for_one_adapter_does_not_starve_another(tiny_folder, tuned):
    loaded = load(tiny_folder, tuned, 1)
    core, order = engine.core_for(loaded, adapter_slots=1), []
    for request in requests_for([1, 2, 1, 1, 0], 3):
        core.scheduler.submit(request)
    while core.scheduler.has_work:
        order += [output.id for output in core.step() or () if output.finish]
    assert order == [0, 4, 1, 2, 3]

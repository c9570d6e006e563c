"""Adapters on the embedding, the head and routed experts: their answers, and the room for them."""

import copy
import json
import warnings
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import Settings
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.resolve import resolve
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options
from server.errors import LaunchError
from tests import simulator
from tests.simulator import CUDA, Simulator
from tests.support.adapter_requests import assert_serves, load_adapter
from tests.support.adapters import (
    BOTH,
    EXPERT_RECIPES,
    SEVEN,
    VOCABULARY_RECIPES,
    Tuned,
    assert_as_peft,
    generate,
    load,
    requests_for,
    tune,
    tune_all,
)
from tests.support.library_formats import library_quantized
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model, tiny_moe
from tests.support.process import ServerProcess
from tests.support.serving import ADMIN_FLAGS, update
from tests.support.speculation import ReferenceMtp

WEIGHTS = "adapter_model.safetensors"
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
PLACES = {
    "cpu": {},
    "torch": {"attention_backend": "torch_native"},
    "simulator": CUDA | {"cuda_graph_max_bs": 2},
}
ALL_AT_ONCE = {"r": 3, "target_modules": [*SEVEN, "embed_tokens"], "modules_to_save": ["lm_head"]}


def check(folder, base, tuned, place="cpu", tolerance=2e-4, **options):
    """With two slots, adapters of different kinds take over each other's."""
    with torch.inference_mode(), Simulator() if place == "simulator" else nullcontext():
        assert_as_peft(load(folder, tuned, 2, **PLACES[place], **options), base, tuned, tolerance)


def reload(base, folder):
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        return Tuned(PeftModel.from_pretrained(copy.deepcopy(base), folder).eval(), folder)


def open_adapters(folder, *adapters, capacity=None, **flags):
    base = resolve(checkpoint_options(Settings(model_path=folder, enable_lora=True, **flags)))
    return open_listed(base, [("mine", str(adapter)) for adapter in adapters], capacity)


def edit_weights(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root, base = tmp_path_factory.mktemp("mixture"), tiny_moe("qwen2_moe")
    recipes = EXPERT_RECIPES | {"everything": ALL_AT_ONCE}
    return save_model(base, root / "base"), base, tune_all(base, root, recipes)


@pytest.mark.parametrize("place", PLACES)
def test_the_embedding_and_the_head(tiny, tiny_folder, tmp_path, place):
    check(tiny_folder, tiny, tune_all(tiny, tmp_path, VOCABULARY_RECIPES), place)


def test_a_tied_base_is_untied_only_where_peft_unties_it(tmp_path):
    base, ties = tiny_model("qwen3", tie_word_embeddings=True), {"ensure_weight_tying": True}
    recipes = VOCABULARY_RECIPES | {
        "tied": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]} | ties,
        "tied-low-rank": {"target_modules": ["embed_tokens"]} | ties,
    }
    check(save_model(base, tmp_path / "base"), base, tune_all(base, tmp_path, recipes))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_copy_that_differs_from_the_base_is_applied(tmp_path, is_tied):
    other, base = (tiny_model(seed=seed, tie_word_embeddings=is_tied) for seed in (1, 0))
    folders = {name: tune(other, tmp_path / name, target_modules=[name]).folder for name in BOTH}
    tuned = {name: reload(base, folder) for name, folder in folders.items()}
    check(save_model(base, tmp_path / "base"), base, tuned)


@pytest.mark.parametrize("place", PLACES)
def test_routed_experts(mixture, place):
    check(*mixture, place)


def test_experts_that_were_saved_one_by_one(tmp_path):
    """The reference is the base with each product added, as PEFT's merge does."""
    folder = save_model(base := tiny_moe("qwen3_moe"), tmp_path / "base")
    merged, tensors = copy.deepcopy(base).requires_grad_(False), {}
    for layer, block in enumerate(merged.model.layers):
        experts = block.mlp.experts
        for expert in range(1, 7):
            weights = *experts.gate_up_proj[expert].chunk(2), experts.down_proj[expert]
            for kind, weight in list(zip(SEVEN[4:], weights, strict=True))[expert == 3 :]:
                rank = 5 if kind == "up_proj" else 2
                a, b = torch.randn(rank, weight.shape[1]) / 9, torch.randn(len(weight), rank) / 9
                weight.add_(b @ a * 6 / rank)
                name = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{kind}"
                tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    config = {"r": 2, "lora_alpha": 6, "rank_pattern": {"up_proj": 5}, "target_modules": SEVEN}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / WEIGHTS)
    check(folder, base, {"old": Tuned(merged, tmp_path)})


@pytest.mark.parametrize(
    ("preset", "place"),
    [
        ("NVFP4", "cpu"),
        pytest.param("W8A8", "simulator", marks=SLOW),
        pytest.param("W8A8", "cpu", marks=EXHAUSTIVE),
        pytest.param("NVFP4", "simulator", marks=EXHAUSTIVE),
        pytest.param("NVFP4", "torch", marks=EXHAUSTIVE),
    ],
)
def test_over_quantized_experts(tmp_path, preset, place):
    model, folder = tiny_moe("qwen3_moe", moe_intermediate_size=32), tmp_path / "base"
    base = library_quantized(model, folder, preset)
    tuned = tune_all(base, tmp_path, {"everything": ALL_AT_ONCE})
    check(folder, base, tuned, place, 1e-3, require_quantization=True)


@SLOW
def test_a_hybrid_mixture(tmp_path):
    folder = save_model(base := tiny_hybrid("qwen3_next"), tmp_path / "base")
    check(folder, base, tune_all(base, tmp_path, {"everything": ALL_AT_ONCE}), tolerance=1e-3)


@pytest.mark.usefixtures("inference_mode")
def test_no_batch_changes_a_bit(mixture):
    folder, _, tuned = mixture
    loaded, requests = load(folder, tuned, dtype="bfloat16"), requests_for([4, 2, 0, 1, 4])

    def scores(outputs):
        return [(o.token, o.logprobs, o.prompt_logprobs) for o in outputs]

    together = generate(loaded, requests, chunked_prefill_size=256)
    alone = [generate(loaded, [request], chunked_prefill_size=5)[0] for request in requests]
    assert list(map(scores, together)) == list(map(scores, alone))


@pytest.mark.parametrize("place", ["cpu", pytest.param("simulator", marks=EXHAUSTIVE)])
def test_two_ranks_with_speculation_through_an_update(mixture, tmp_path, place):
    folder, base, tuned = mixture
    flags, env = (simulator.FLAGS, simulator.environment()) if place == "simulator" else ((), None)
    flags += (*ADMIN_FLAGS, "--tp", 2, "--speculative-algorithm", "NGRAM")
    flags += ("--lora-paths", f"listed={tuned['everything'].folder}")
    flags += ("--lora-modules-to-save", "embed_tokens")
    later = tune(base, tmp_path / "later", **VOCABULARY_RECIPES["embedding"])
    with ServerProcess(folder, *flags, env=env) as server:
        assert load_adapter(server.wait_ready(), "later", later.folder).is_success
        models = {None: base, "listed": tuned["everything"].model, "later": later.model}
        assert_serves(server, models, logprob_start_len=0)
        other = tiny_moe("qwen2_moe", seed=1)
        assert update(server, save_model(other, tmp_path / "other")).is_success
        models = {"listed": tuned["everything"].folder, "later": later.folder}
        assert_serves(server, {name: reload(other, path).model for name, path in models.items()})


@EXHAUSTIVE
def test_a_hybrids_mtp_layer_drafts_without_the_adapter(tmp_path):
    ReferenceMtp(base := tiny_hybrid()).save(folder := save_model(base, tmp_path / "base"))
    tuned = tune(base, tmp_path / "mine", **ALL_AT_ONCE)
    flags = "--speculative-algorithm", "NEXTN", "--lora-paths", f"mine={tuned.folder}"
    with ServerProcess(folder, *flags) as server:
        assert_serves(server.wait_ready(), {"mine": tuned.model, None: base})


def test_room_is_reserved_only_if_it_is_named_or_needed(mixture):
    folder, _, tuned = mixture

    def room(*names, **flags):
        _, capacity = open_adapters(folder, *(tuned[name].folder for name in names), **flags)
        large = [kind for kind in capacity.kinds if kind in ("embed_tokens", "experts")]
        return capacity.slots, capacity.max_rank, large, capacity.saved

    assert room() == room(lora_target_modules=tuple(SEVEN)) == (8, 16, [], ())
    assert room("linear") == (2, 16, ["experts"], ())
    assert room("seven", lora_target_modules=tuple(SEVEN)) == (2, 16, ["experts"], ())
    assert room(*tuned) == (4, 16, ["embed_tokens", "experts"], ("lm_head",))
    assert room(lora_target_modules=("all", "embed_tokens")) == (8, 16, ["embed_tokens"], ())
    assert room(lora_modules_to_save="lm_head", max_loras_per_batch=5) == (5, 16, [], ("lm_head",))
    with pytest.raises(LaunchError, match=r"names norm, but .* only embed_tokens and lm_head"):
        room(lora_modules_to_save="norm")


def test_an_adapter_without_room_is_told_the_flag(mixture):
    folder, _, tuned = mixture
    flags = {}
    for remedy, given in [
        ("target-modules all embed_tokens experts", ("all", "embed_tokens", "experts")),
        ("modules-to-save lm_head", "lm_head"),
    ]:
        capacity = open_adapters(folder, **flags)[1]
        with pytest.raises(LaunchError, match=f"Start the server with --lora-{remedy}"):
            open_adapters(folder, tuned["everything"].folder, capacity=capacity)
        flags["lora_" + remedy.split()[0].replace("-", "_")] = given
    open_adapters(folder, tuned["everything"].folder, capacity=open_adapters(folder, **flags)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_copy_needs_room_only_if_it_differs(tiny_folder, tuned, tmp_path, dtype):
    folder = copy_checkpoint(tuned["head"].folder, tmp_path / "adapter")
    edit_weights(
        folder, lambda tensors: tensors.update({k: v.to(dtype) for k, v in tensors.items()})
    )
    (opened,), no_room = open_adapters(tiny_folder, folder)
    assert (no_room.saved, opened.fetch(Progress()).saved) == ((), {})
    head = "base_model.model.lm_head.base_layer.weight"
    edit_weights(folder, lambda tensors: tensors[head][100, 7].add_(0.01))
    assert open_adapters(tiny_folder, folder)[1].saved == ("lm_head",)
    with pytest.raises(LaunchError, match=r"differs from .* --lora-modules-to-save lm_head"):
        open_adapters(tiny_folder, folder, capacity=no_room)[0][0].fetch(Progress())


HEAD, DOWN = "base_model.model.lm_head.weight", "base_model.model.model.layers.0.mlp.experts.lora_"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({HEAD: None}, "modules_to_save has lm_head, which its file lacks"),
        ({HEAD: torch.ones(271, 64)}, "271 tokens, and the model has 270"),
        ({HEAD: torch.empty(0)}, "ZeRO-3"),
        ({HEAD: torch.full((270, 64), torch.nan)}, r"lm_head\.weight .* not finite"),
        ({f"{DOWN}A.weight": torch.ones(18, 21)}, "rank 3 for each of 7 experts"),
        (
            {f"{DOWN}A.weight": torch.ones(21, 64), f"{DOWN}B.weight": torch.ones(21, 21)},
            "the other way round",
        ),
    ],
)
def test_faulty_tensors(mixture, tmp_path, changes, cause):
    folder = copy_checkpoint(mixture[2]["everything"].folder, tmp_path / "adapter")
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)
    with pytest.raises(LaunchError, match=cause), torch.inference_mode():
        load(mixture[0], {"mine": Tuned(None, folder)})

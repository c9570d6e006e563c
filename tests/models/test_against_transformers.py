import pytest
import torch

from server.platforms.cpu.library import usable_instruction_sets
from tests.support import engine
from tests.support.devices import device_with
from tests.support.models import save_model, tiny_model
from tests.support.reference import random_tokens, reference, scored


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50_000.0, **more}}


SHORT = {"factor": 8.0, "original_max_position_embeddings": 512}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "mistral-mha": ("mistral", {"num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", **SHORT)),
    "qwen3-wide-heads": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3-mha-yarn": (
        "qwen3",
        {"num_key_value_heads": 4} | rope("yarn", beta_fast=16.0, truncate=False, **SHORT),
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_at_long_positions(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    model = tiny_model(family, **overrides)
    loaded = engine.load(engine.plan_for(save_model(model, tmp_path)))
    tokens, ours = scored(loaded, random_tokens(3000), 8)
    torch.testing.assert_close(ours, reference(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kernels", [*usable_instruction_sets(), "torch_native", "unbuilt"])
def test_every_set_of_kernels_computes_the_same(dtype, kernels, tmp_path):
    model = tiny_model("qwen3", attention_bias=True).to(getattr(torch, dtype))
    loaded = engine.load(
        engine.plan_for(save_model(model, tmp_path)), on=device_with(kernels), mapped=True
    )
    tokens, ours = scored(loaded, random_tokens(40), 4)
    exact = reference(
        tiny_model("qwen3", attention_bias=True).to(getattr(torch, dtype)).float(), tokens
    )
    tolerance = {"float32": 1e-4, "bfloat16": 0.15, "float16": 0.02}[dtype]
    torch.testing.assert_close(ours, exact, atol=tolerance, rtol=0)


def test_smollm2_is_within_bfloat16_noise(smollm2_folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "The river rose in the night, and by morning the lower field was a lake. The farmer"
    prompt = AutoTokenizer.from_pretrained(smollm2_folder).encode(text)
    loaded = engine.load(engine.plan_for(smollm2_folder), mapped=True)
    tokens, ours = scored(loaded, prompt, 12)
    model = AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.bfloat16)
    rounded = reference(model, tokens)
    exact = reference(model.float(), tokens)
    assert (ours - exact).abs().mean() <= 1.5 * (rounded - exact).abs().mean()
    assert (ours - exact).abs().max() < 0.3

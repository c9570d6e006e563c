"""Sliding windows against transformers: past the window, across chunks and after a prefix hit."""

import pytest
import torch

from server.errors import LaunchError
from server.platforms.torch_ops import attention as sdpa_attention
from tests.support import engine
from tests.support.editing import edit_config, to_mistral
from tests.support.models import reference_logprobs, save_model, tiny_model, tiny_moe
from tests.support.reference import random_tokens

QWEN = {"use_sliding_window": True, "sliding_window": 21}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
VARIANTS = {
    "mistral": (tiny_model, "mistral", {"sliding_window": 21}, (21, 21)),
    "mistral-mixed": (tiny_model, "mistral", {"sliding_window": 21} | MIXED, (21, 0)),
    "qwen2-later-layers": (tiny_model, "qwen2", QWEN | {"max_window_layers": 1}, (0, 21)),
    "qwen3-mixed": (tiny_model, "qwen3", QWEN | MIXED, (21, 0)),
    "qwen2-moe": (tiny_moe, "qwen2_moe", QWEN, (21, 0)),
    "qwen3-moe": (tiny_moe, "qwen3_moe", QWEN, (21, 21)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs(variant, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    make, family, overrides, windows = VARIANTS[variant]
    save_model(make(family, **overrides), tmp_path)
    if "layer_types" not in overrides:  # as transformers 4 saved them
        edit_config(tmp_path, ["layer_types"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    plan = engine.plan_for(tmp_path)
    assert plan.config.windows == windows
    monkeypatch.setattr(sdpa_attention, "MASK_ELEMENTS", 600)
    text = random_tokens(300)
    for backend in ("native", "torch_native"):
        loaded = engine.load(plan, attention_backend=backend)
        scheduler = engine.scheduler_for(loaded, chunked_prefill_size=48)
        for lengths in ([70, 3, 18], [300]):  # the last finds the first one's pages
            requests = [engine.request(i, text[:n]) for i, n in enumerate(lengths)]
            results = engine.generate(loaded, *requests, scheduler=scheduler)
            for request, outputs in zip(requests, results, strict=True):
                tokens = request.prompt + [output.token for output in outputs]
                expected = reference_logprobs(model, tokens)[len(request.prompt) - 1 : -1].amax(1)
                ours = torch.tensor([output.logprobs.logprob for output in outputs])
                torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
        assert results[0][0].cached_tokens >= 64


@pytest.mark.parametrize(
    "changes",
    [{"use_sliding_window": False}, {"max_window_layers": 2}, {"sliding_window": 4096}],
    ids=str,
)
def test_a_window_that_changes_nothing_is_none(tmp_path, changes):
    save_model(tiny_model("qwen2", **QWEN, max_window_layers=0), tmp_path)
    edit_config(tmp_path, ["layer_types"], **changes)
    assert engine.plan_for(tmp_path).config.windows == ()


def test_mistrals_list_repeats_over_the_layers(tmp_path):
    save_model(tiny_model("mistral", num_hidden_layers=3), tmp_path)
    to_mistral(tmp_path, sliding_window=[None, 8])
    assert engine.plan_for(tmp_path).config.windows == (0, 8, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["sliding_attention"]},
        {"layer_types": ["chunked_attention"] * 2},
        {"sliding_window": -1},
    ],
    ids=str,
)
def test_a_bad_key_is_refused_by_name(tmp_path, changes):
    edit_config(save_model(tiny_model("qwen2", **QWEN), tmp_path), **changes)
    with pytest.raises(LaunchError, match=next(iter(changes))):
        engine.plan_for(tmp_path)

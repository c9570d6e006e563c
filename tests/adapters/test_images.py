"""Adapters of a model that takes images. The vision tower is served unchanged."""

import pytest
import torch
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from launcher import Engine, RequestError
from tests.support.adapters import tune
from tests.support.image_requests import PLACEHOLDER, noise, url_of
from tests.support.models import reference_logprobs
from tests.support.vision import (
    IMAGE_PAD,
    reference_image_logprobs,
    save_vision_model,
    tiny_vision_model,
)

TEXT, IMAGE, ONE_TOKEN = f"What is {PLACEHOLDER}?", noise(61, 45), {"max_new_tokens": 1}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root, base = tmp_path_factory.mktemp("images"), tiny_vision_model("qwen3_vl_moe")
    folder = save_vision_model(base, root / "base")
    recipe = {
        "target_modules": ["q_proj", "qkv", "embed_tokens"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        "modules_to_save": ["lm_head"],
    }
    tuned = {name: tune(base, root / name, **recipe) for name in ("tower", "text")}
    # Training without images leaves the tower's B at zero.
    for name, parameter in tuned["text"].model.named_parameters():
        if "visual" in name and "lora_B" in name:
            parameter.data.zero_()
    tuned["text"].model.save_pretrained(tuned["text"].folder, save_embedding_layers=False)
    paths = {name: adapter.folder for name, adapter in tuned.items()}
    with Engine(model_path=folder, lora_paths=paths, context_length=256) as engine:
        yield engine, folder, tuned


def assert_next_token(reply, logprobs):
    ((score, token, *_),) = reply["meta_info"]["output_token_logprobs"]
    torch.testing.assert_close(torch.tensor(score), logprobs[-1, token], atol=1e-3, rtol=0)


def test_an_adapter_that_leaves_the_tower_alone_answers_as_peft_does(served):
    engine, folder, tuned = served
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)([IMAGE], return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False)
    at = tokens.index(IMAGE_PAD)
    tokens[at : at + 1] = [IMAGE_PAD] * (int(pixels["image_grid_thw"].prod()) // 4)
    options = {"image_data": url_of(IMAGE), "lora_path": "text", "return_logprob": True}
    reply = engine.generate(TEXT, ONE_TOKEN | {"temperature": 0}, **options)
    assert_next_token(reply, reference_image_logprobs(tuned["text"].model, tokens, **pixels))


def test_an_adapter_that_changes_the_tower_serves_only_text(served):
    engine, _, tuned = served
    with pytest.raises(RequestError, match="changes the vision tower"):
        engine.generate(TEXT, ONE_TOKEN | {"n": 2}, image_data=url_of(IMAGE), lora_path="tower")
    tokens, options = [*range(5, 25)], {"lora_path": "tower", "return_logprob": True}
    reply = engine.generate(tokens, ONE_TOKEN | {"temperature": 0}, **options)
    assert_next_token(reply, reference_logprobs(tuned["tower"].model, tokens))

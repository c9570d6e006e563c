"""Small random models of the four families that take images, as transformers builds them."""

import json

import torch

from tests.support.models import save_byte_tokenizer, tiny_hybrid, tiny_model, tiny_moe

FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = range(258, 262)  # after the byte tokenizer's
VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
TOKEN_PIXELS = 8
TOWER = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": TOKEN_PIXELS // 2,
    "num_position_embeddings": 25,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny_vision_model(family="qwen3_vl", seed=0, **tower):
    """A float32 model in which every weight, and every axis of RoPE, matters to the logits."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
    if family.startswith("qwen3_5"):
        text = tiny_hybrid(
            f"{family}_text", seed, rope_parameters=rope | {"partial_rotary_factor": 0.75}
        )
    else:
        tower = {"deepstack_visual_indexes": [0, 1]} | tower
        make = tiny_moe if family.endswith("moe") else tiny_model
        text = make(family.replace("_vl", ""), seed, rope_parameters=rope)
    keys = text.config.to_dict()
    keys = {key: keys[key] for key in keys.keys() - {"model_type", "architectures"}}
    ids = {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    ids |= {"image_token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD, "tie_word_embeddings": False}
    config = AutoConfig.for_model(family, text_config=keys, vision_config=TOWER | tower, **ids)
    with torch.inference_mode(False), torch.no_grad():
        model = AutoModelForImageTextToText.from_config(config).float().eval()
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.model.visual.named_parameters():
            is_gain = "norm" in name and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.15, generator=generator)
    if family.endswith("moe"):
        model.set_experts_implementation("eager")
    return model


def save_vision_model(model, folder, **options):
    """Save it with a byte tokenizer, a chat template and a preprocessor config like Qwen's."""
    from transformers import PreTrainedTokenizerFast

    model.save_pretrained(folder, **options)
    save_byte_tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(VISION_TOKENS), special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    preprocessor = {
        "size": {"shortest_edge": 4 * TOKEN_PIXELS**2, "longest_edge": 256 * TOKEN_PIXELS**2},
        "patch_size": TOWER["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.5, 0.6, 0.7],
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def reference_image_logprobs(model, tokens, pixel_values, image_grid_thw):
    """Row i is transformers' distribution of the token after `tokens[: i + 1]`."""
    input_ids = torch.tensor([tokens])
    images = {"pixel_values": pixel_values, "image_grid_thw": image_grid_thw}
    with torch.no_grad():
        output = model(input_ids, mm_token_type_ids=(input_ids == IMAGE_PAD).int(), **images)
    return output.logits[0].float().log_softmax(-1)

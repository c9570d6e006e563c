"""Small random checkpoints, built and saved by transformers, and its answers for them."""

import shutil
from pathlib import Path

import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_byte_tokenizer(folder):
    """Ids 0 to 255 are bytes, in the library's order; 256 is <s> and 257 is </s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def tiny_model(family="llama", seed=0, **overrides):
    """A float32 model whose every weight, bias and norm matters to its logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 270,  # padded past the tokenizer's
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    if family == "mistral":
        sizes["sliding_window"] = None
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | overrides))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    return model.float().eval()


def tiny_moe(family, seed=0, **overrides):
    sizes = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
    if family == "qwen2_moe":
        sizes["shared_expert_intermediate_size"] = 37
    model = tiny_model(family, seed, **sizes | overrides)
    model.set_experts_implementation("eager")  # the default takes no odd sizes
    return model


def tiny_hybrid(family="qwen3_5_text", seed=0, **overrides):
    """Its delta nets forget slowly, so a state that was lost or stale shows long after."""
    sizes = {
        "num_hidden_layers": 4,
        "layer_types": [f"{kind}_attention" for kind in ("linear", "linear", "full", "linear")],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    }
    if family == "qwen3_5_text":
        model = tiny_model(family, seed, **sizes | overrides)
    else:
        model = tiny_moe(family, seed, shared_expert_intermediate_size=37, **sizes | overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.sub_(torch.linspace(2, 6, len(parameter)))
            elif "norm" in name and "linear_attn" not in name:  # these are stored less 1
                parameter.sub_(1)
    return model


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_byte_tokenizer(folder)
    return Path(folder)


def copy_checkpoint(source, destination):
    return Path(shutil.copytree(source, destination))


def reference_logprobs(model, tokens):
    """Row i is transformers' distribution of the token after `tokens[: i + 1]`."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def save_multimodal(text_model, folder):
    """As Qwen publishes them, with a vision encoder whose every number is NaN."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = text_model.config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    family = text.model_type.removesuffix("_text")
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision)
    with torch.inference_mode(False), torch.no_grad():
        whole = AutoModelForImageTextToText.from_config(config)
        whole.model.language_model, whole.lm_head = text_model.model, text_model.lm_head
        for parameter in whole.model.visual.parameters():
            parameter.fill_(torch.nan)
    return save_model(whole, folder)

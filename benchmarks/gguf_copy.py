"""Converts a model to GGUF for the peers. No benchmark counts the time that this takes."""

import itertools
import json
import re

from benchmarks.checkpoints import HOME


def gguf_copy(name, folder, *, float16=False):
    """Return the converted file, in bfloat16 for llama.cpp or in float16 for OpenVINO."""
    path = HOME / f"{name}{'-f16' * float16}.gguf"
    if not path.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        convert(folder, path.with_suffix(".partial"), float16)
        path.with_suffix(".partial").rename(path)
    return path


def convert(folder, path, float16):
    import gguf
    import torch

    config = json.loads((folder / "config.json").read_text())
    family, config = config["model_type"].replace("_", ""), config.get("text_config", config)
    layers, rope = config["num_hidden_layers"], config.get("rope_parameters", config)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    head_dim = config.get("head_dim") or config["hidden_size"] // heads["q_proj"]
    writer = gguf.GGUFWriter(path, family)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_F16" if float16 else "MOSTLY_BF16"])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if experts := config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if is_hybrid := family == "qwen35":
        add_hybrid_keys(writer, config)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocab, key=vocab.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if family == "llama" else "qwen2")
    writer.add_token_list(tokens)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    tensors = tensors_in(folder, experts)
    for name, stored in itertools.starmap(hybrid_tensor, tensors) if is_hybrid else tensors:
        target = names.get_name(name, (".weight", ".bias"))
        role, tensor = name.split(".")[-2], stored
        if family == "llama" and role in heads:  # llama.cpp rotates adjacent pairs
            tensor = stored.unflatten(0, (heads[role], 2, -1)).transpose(1, 2).flatten(0, 2)
        if tensor.dim() == 1 or role in ("gate", "conv1d"):  # float32, as from its own converter
            writer.add_tensor(target, tensor.float().numpy())
        elif float16:
            writer.add_tensor(target, tensor.half().numpy())
        else:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_hybrid_keys(writer, config):
    rope, heads = config["rope_parameters"], config["linear_num_value_heads"]
    if heads != config["linear_num_key_heads"]:
        raise ValueError("llama.cpp orders grouped value heads differently. Use its own converter.")
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])


def hybrid_tensor(name, tensor):
    """Give a tensor of Qwen3.5 the name and the form that llama.cpp expects."""
    name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
    if name.endswith("A_log"):
        return name, -tensor.float().exp()
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return name, tensor.float() + 1
    return name, tensor.squeeze(1) if "conv1d" in name else tensor


def tensors_in(folder, experts):
    """Yield the folder's tensors by name, with each layer's experts stacked as GGUF has them."""
    import torch
    from safetensors.torch import load_file

    stacks = {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if not (expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name)):
                yield name, tensor
                continue
            stack = stacks.setdefault(stacked := expert[1] + expert[3], {})
            stack[int(expert[2])] = tensor
            if len(stack) == experts:
                yield stacked, torch.stack([stack.pop(index) for index in range(experts)])

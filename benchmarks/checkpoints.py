"""The models that the benchmarks run: SmolLM2 from the hub, and random ones of Qwen's shapes."""

import itertools
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.settings.groups import DEFAULT_MODEL

HOME = Path(os.environ.get("BENCHMARK_DIR", Path(__file__).parents[1] / ".tools/models"))
SHARD_BYTES = 4 << 30
BFLOAT16_ONE = b"\x80\x3f"
HUB_MODELS = {"smollm2": DEFAULT_MODEL, "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
# hidden, layers, heads, KV heads, MLP, vocabulary, tied, and perhaps (experts, those for a token)
SHAPES = {
    "tiny": (256, 2, 4, 2, 512, 1024, False),
    "qwen3-1.7b": (2048, 28, 16, 8, 6144, 151936, True),
    "qwen3-7b": (4096, 30, 32, 8, 12288, 151936, False),  # the 8B shape, cut to 14 GB
    "qwen3-8b": (4096, 36, 32, 8, 12288, 151936, False),
    "qwen3-14b": (5120, 40, 40, 8, 17408, 151936, False),
    # Qwen3-30B-A3B's layers with half of their experts, cut to 7 GB
    "qwen3-moe-3b": (2048, 10, 32, 4, 768, 151936, True, (64, 8)),
}
# hidden, layers, heads, KV heads, MLP, vocabulary, heads of a delta net
HYBRID_SHAPES = {
    "tiny-qwen3.5": (256, 4, 2, 1, 512, 1024, 2),
    "qwen3.5-2b": (2048, 24, 8, 2, 6144, 248320, 16),
}
# The same with a vision tower: depth, hidden, heads, MLP
HYBRID_SHAPES |= {
    "tiny-qwen3.5-vision": (*HYBRID_SHAPES["tiny-qwen3.5"], (2, 128, 2, 256)),
    "qwen3.5-2b-vision": (*HYBRID_SHAPES["qwen3.5-2b"], (24, 1024, 16, 4096)),
}
# These come just before the end token, which has the last id.
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
VISION_CHAT_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}",
)


def model_folder(name):
    """Made on first use."""
    if name in HUB_MODELS:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(HUB_MODELS[name], allow_patterns=["*.json", "*.safetensors"]))
    if name not in SHAPES | HYBRID_SHAPES:
        return Path(name)
    folder = HOME / name
    if not folder.exists():
        partial = HOME / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        if name in SHAPES:
            generate(partial, *SHAPES[name])
        else:
            generate_hybrid(partial, *HYBRID_SHAPES[name])
        partial.rename(folder)
    return folder


def generate(
    folder, hidden, layers, heads, kv_heads, mlp, vocab, tied, experts=None, is_sparse=False
):
    folder.mkdir(parents=True)
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "torch_dtype": "bfloat16",
        "eos_token_id": vocab - 1,
    }
    gated = {"down_proj": (hidden, mlp), "gate_proj": (mlp, hidden), "up_proj": (mlp, hidden)}
    if experts:
        count, top_k = experts
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": count,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": mlp,
            "norm_topk_prob": True,
        }
        gated = {f"experts.{i}.{name}": gated[name] for i in range(count) for name in gated}
        gated["gate"] = (count, hidden)
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "input_layernorm": (hidden,),
        **{f"mlp.{name}": shape for name, shape in gated.items()},
        "post_attention_layernorm": (hidden,),
        "self_attn.k_norm": (128,),
        "self_attn.k_proj": (kv_heads * 128, hidden),
        "self_attn.o_proj": (hidden, heads * 128),
        "self_attn.q_norm": (128,),
        "self_attn.q_proj": (heads * 128, hidden),
        "self_attn.v_proj": (kv_heads * 128, hidden),
    }
    shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for index in range(layers):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {"model.norm.weight": (hidden,)} | (
        {} if tied else {"lm_head.weight": (vocab, hidden)}
    )
    (save_holes if is_sparse else save_weights)(folder, shapes)
    save_tokenizer(folder, vocab)


def generate_hybrid(folder, hidden, layers, heads, kv_heads, mlp, vocab, linear_heads, tower=None):
    """Laid out as Qwen3.5 is published, but with no MTP layer, and with a tower only if given."""
    folder.mkdir(parents=True)
    kinds = ["linear_attention" if (i + 1) % 4 else "full_attention" for i in range(layers)]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "model_type": "qwen3_5_text",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": linear_heads,
        "linear_num_value_heads": linear_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "eos_token_id": vocab - 1,
    }
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config |= {"text_config": text, "tie_word_embeddings": True}
    width = linear_heads * 128
    mixers = {
        "linear_attention": {
            "linear_attn.A_log": (linear_heads,),
            "linear_attn.conv1d.weight": (3 * width, 1, 4),
            "linear_attn.dt_bias": (linear_heads,),
            "linear_attn.in_proj_a.weight": (linear_heads, hidden),
            "linear_attn.in_proj_b.weight": (linear_heads, hidden),
            "linear_attn.in_proj_qkv.weight": (3 * width, hidden),
            "linear_attn.in_proj_z.weight": (width, hidden),
            "linear_attn.norm.weight": (128,),
            "linear_attn.out_proj.weight": (hidden, width),
        },
        "full_attention": {
            "self_attn.k_norm.weight": (256,),
            "self_attn.k_proj.weight": (kv_heads * 256, hidden),
            "self_attn.o_proj.weight": (hidden, heads * 256),
            "self_attn.q_norm.weight": (256,),
            "self_attn.q_proj.weight": (2 * heads * 256, hidden),
            "self_attn.v_proj.weight": (kv_heads * 256, hidden),
        },
    }
    common = {
        "input_layernorm.weight": (hidden,),
        "mlp.down_proj.weight": (hidden, mlp),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "post_attention_layernorm.weight": (hidden,),
    }
    shapes = {"embed_tokens.weight": (vocab, hidden), "norm.weight": (hidden,)}
    for index, kind in enumerate(kinds):
        shapes |= {f"layers.{index}.{name}": s for name, s in (common | mixers[kind]).items()}
    shapes = {f"model.language_model.{name}": shape for name, shape in shapes.items()}
    if tower:
        config["vision_config"], tower_shapes = describe_tower(*tower, hidden)
        config |= dict(zip(VISION_TOKENS, itertools.count(vocab - 1 - len(VISION_TOKENS))))
        shapes |= {f"model.visual.{name}": shape for name, shape in tower_shapes.items()}
        save_preprocessor(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_weights(folder, shapes)
    save_tokenizer(folder, vocab, has_images=bool(tower))


def describe_tower(depth, hidden, heads, mlp, output):
    """Return a tower's part of the config, and the shapes of its tensors."""
    config = {
        "depth": depth,
        "hidden_size": hidden,
        "num_heads": heads,
        "intermediate_size": mlp,
        "out_hidden_size": output,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 2304,
    }
    block = {
        "norm1": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
        "norm2": (hidden,),
        "mlp.linear_fc1": (mlp, hidden),
        "mlp.linear_fc2": (hidden, mlp),
    }
    layers = {
        "patch_embed.proj": (hidden, 3, 2, 16, 16),
        **{f"blocks.{i}.{name}": shape for i in range(depth) for name, shape in block.items()},
        "merger.norm": (hidden,),
        "merger.linear_fc1": (4 * hidden, 4 * hidden),
        "merger.linear_fc2": (output, 4 * hidden),
    }
    shapes = {"pos_embed.weight": (2304, hidden)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return config, shapes


def save_preprocessor(folder):
    config = {
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


def save_weights(folder, shapes):
    """Write random bfloat16 weights, with a thread for each shard. Every vector is all ones."""
    import torch

    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(16_777_213, generator=generator) * 0.02).bfloat16()
    data = memoryview(noise.view(torch.int16).numpy())

    def pieces(shape):
        """Return a tensor's bytes. A matrix starts anywhere in the noise, and wraps around."""
        if len(shape) == 1:
            return [BFLOAT16_ONE * shape[0]]
        count, start = math.prod(shape), int(torch.randint(len(noise), (), generator=generator))
        first = data[len(data) - start :][:count]
        whole, rest = divmod(count - len(first), len(data))
        return [first, *[data] * whole, data[:rest]]

    contents = {name: pieces(shape) for name, shape in shapes.items()}
    with ThreadPoolExecutor() as pool:
        writes = [
            pool.submit(append_tensors, path, [contents[name] for name in names])
            for path, names in save_headers(folder, shapes).items()
        ]
    for write in writes:
        write.result()


def save_holes(folder, shapes):
    """Write weights that are all zeros, as sparse files."""
    for path, names in save_headers(folder, shapes).items():
        os.truncate(path, path.stat().st_size + sum(2 * math.prod(shapes[name]) for name in names))


def append_tensors(path, tensors):
    with path.open("ab") as file:
        file.writelines(itertools.chain.from_iterable(tensors))


def save_headers(folder, shapes):
    """Write the index and each shard's header, and return the tensors that must follow each header.

    A shard's tensors are in the order of their names, as transformers leaves them.
    """
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    ends = itertools.accumulate(sizes.values())
    numbers = {name: end // SHARD_BYTES + 1 for name, end in zip(shapes, ends, strict=True)}
    count = max(numbers.values())
    files = {name: f"model-{n:05}-of-{count:05}.safetensors" for name, n in numbers.items()}
    if count == 1:
        files = dict.fromkeys(files, "model.safetensors")
    else:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shards = {}
    for name in sorted(shapes):
        shards.setdefault(folder / files[name], []).append(name)
    for path, names in shards.items():
        header = {"__metadata__": {"format": "pt"}}
        offsets = itertools.pairwise(itertools.accumulate(map(sizes.get, names), initial=0))
        for name, span in zip(names, offsets, strict=True):
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
    return shards


def save_tokenizer(folder, size, has_images=False):
    """A byte-level BPE with a merge for each id, so that it takes a real one's time to load."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "etaoinshrdlucmfwypvbgkĠ"
    words = (
        w for n in itertools.count(2) for w in map("".join, itertools.product(letters, repeat=n))
    )
    special = [*(VISION_TOKENS.values() if has_images else ()), "<|end|>"]
    merged = list(itertools.islice(words, size - len(alphabet) - len(special)))
    vocab = {token: index for index, token in enumerate(alphabet + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": VISION_CHAT_TEMPLATE if has_images else CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

"""Ways to change a saved checkpoint into the ones that people have."""

import json
import subprocess
from contextlib import contextmanager

import torch
from safetensors.torch import load, save_file

from launcher.checkpoint.formats import pickle

Q = "model.layers.0.self_attn.q_proj.weight"
K = "model.layers.1.self_attn.k_proj.weight"
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


def edit_config(folder, remove=(), name="config.json", **changes):
    path = folder / name
    config = {k: v for k, v in json.loads(path.read_text()).items() if k not in remove}
    path.write_text(json.dumps(config | changes, indent=2))


def take_tensors(folder):
    """Removes the file that held them."""
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    path.unlink()
    return tensors


@contextmanager
def edit_tensors(folder):
    tensors = take_tensors(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def save_shards(folder, tensors, count=2, *, stem="model", suffix=".safetensors", index=True):
    save = save_file if suffix == ".safetensors" else torch.save
    files = [f"{stem}-{n + 1:05}-of-{count:05}{suffix}" for n in range(count)]
    weight_map = {name: files[n % count] for n, name in enumerate(sorted(tensors))}
    for file in files:
        save({name: t for name, t in tensors.items() if weight_map[name] == file}, folder / file)
    if index:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return files


def shard(folder, count=2, **options):
    return save_shards(folder, take_tensors(folder), count, **options)


def to_pickle(folder, name="pytorch_model.bin", wrap=lambda tensors: tensors, **options):
    torch.save(wrap(take_tensors(folder)), folder / name, **options)
    return folder / name


def described(checkpoint):
    """What a rank does for a pickled checkpoint."""
    if checkpoint.weights.plan is None:
        checkpoint.weights.describe(
            [pickle.describe(file.path) for file in checkpoint.weights.files]
        )
    return checkpoint


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def write_sums(folder, *arguments):
    sums = subprocess.check_output(["sha256sum", *arguments], cwd=folder)
    (folder / "SHA256SUMS").write_bytes(sums)


def add_mtp_layers(folder, prefix="model.mtp.layers.", size=8):
    with edit_tensors(folder) as tensors:
        for layer in range(2):
            tensors[f"{prefix}{layer}.proj.weight"] = torch.full((size, size), float(layer))
        tensors["mtp.fc.weight"] = torch.zeros(4, 4)


def to_mistral(folder, **more):
    """The inverse of transformers' script that converts Mistral's layout."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    renames = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "post_attention_layernorm": "ffn_norm",
        "input_layernorm": "attention_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    }
    tensors = {}
    for name, tensor in take_tensors(folder).items():
        renamed = name
        for old, new in renames.items():
            renamed = renamed.replace(old, new)
        tensors[renamed] = tensor
        if "q_proj" in name or "k_proj" in name:
            halves = tensor.view(-1, 2, config["head_dim"] // 2, tensor.shape[1])
            tensors[renamed] = halves.transpose(1, 2).reshape(tensor.shape)
    save_file(tensors, folder / "consolidated.safetensors")
    params = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "head_dim": config["head_dim"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "max_seq_len": config["max_position_embeddings"],
    }
    (folder / "params.json").write_text(json.dumps(params | more))


def to_fp8(folder, style, strategy, block=(128, 128)):
    """Quantize each projection. Returns the state dict that the result stands for."""
    scale_name = "_scale_inv" if (style, strategy) == ("fp8", "block") else "_scale"
    with edit_tensors(folder) as tensors:
        restored = dict(tensors)
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            weight = tensors[name].float()
            rows, columns = weight.shape
            height, width = {"tensor": weight.shape, "channel": (1, columns)}.get(strategy, block)
            peaks = [[b.abs().max() for b in band.split(width, 1)] for band in weight.split(height)]
            scale = torch.tensor(peaks) / 448
            spread = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[name + scale_name] = scale.squeeze() if strategy == "tensor" else scale
            tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
            restored[name] = tensors[name].float() * spread
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(())
    blocks = list(block) if strategy == "block" else None
    if style == "fp8":
        config = {"weight_block_size": blocks, "ignored_layers": ["lm_head"]}
    else:
        weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": blocks}
        group = {"targets": ["Linear"], "weights": weights}
        config = {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    edit_config(folder, quantization_config={"quant_method": style} | config)
    return restored


def zero_after(path, length):
    """Damage a file as a crash can: it keeps its size, and ends in zeros."""
    content = path.read_bytes()
    path.write_bytes(content[:length].ljust(len(content), b"\0"))


def stack_experts(folder, model, *, transposed):
    """Store each layer's experts as two stacks, however `save_pretrained` stored them."""
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        for name, stack in model.state_dict().items():
            if ".experts." in name:
                tensors[name] = (stack.mT if transposed else stack).contiguous()

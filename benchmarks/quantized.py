"""Makes quantized variants of the benchmark models, such as `qwen3-1.7b-awq`, and Q4_0 files."""

import json
import math
import shutil
import subprocess

from benchmarks import checkpoints
from benchmarks.checkpoints import HOME
from benchmarks.gguf_copy import gguf_copy

# These follow published checkpoints: AWQ has zero points, and the others are symmetric.
INT4_SCHEMES = {
    "awq": {"layout": "awq"},
    "gptq": {"layout": "gptq", "symmetric": True},
    "gptq-act-order": {"layout": "gptq", "symmetric": True, "act_order": True},
    "w4a16": {"layout": "w4a16", "symmetric": True},
}
PRESETS = {"int8": "W8A8", "nvfp4": "NVFP4"}  # which compressed-tensors quantizes
VARIANTS = [*INT4_SCHEMES, *PRESETS]


def base_of(name):
    """Return the name of a variant's unquantized model, or None if `name` is not a variant."""
    return next(
        (
            name.removesuffix(f"-{v}")
            for v in VARIANTS
            if name.endswith(f"-{v}") and "/" not in name
        ),
        None,
    )


def model_folder(name):
    """Return the folder of a model or a variant, and generate it if it is missing."""
    if (base := base_of(name)) is None:
        return checkpoints.model_folder(name)
    if not (folder := HOME / name).exists():
        partial = HOME / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        save_variant(checkpoints.model_folder(base), partial, name.removeprefix(f"{base}-"))
        partial.rename(folder)
    return folder


def save_variant(source, folder, variant):
    """Quantize all but the head, with INT4 in the largest groups up to 128 that fit evenly."""
    from safetensors.torch import load_file, save_file

    from tests.support.int4 import Scheme, quantize
    from tests.support.library_formats import PROJECTIONS, compress

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    hidden = config.get("text_config", config)["hidden_size"]
    places = {}
    if variant in INT4_SCHEMES:
        scheme = Scheme(group_size=math.gcd(128, hidden), **INT4_SCHEMES[variant])
        config["quantization_config"] = scheme.config()
        (folder / "config.json").write_text(json.dumps(config))
    for file in (files := sorted(source.glob("*.safetensors"))):
        tensors = load_file(file)
        if variant in PRESETS:
            compress(tensors, PRESETS[variant], folder)
        else:
            for _ in quantize(tensors, scheme, PROJECTIONS):
                pass
        save_file(tensors, folder / file.name, {"format": "pt"})
        places |= dict.fromkeys(tensors, file.name)
    if len(files) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def gguf_for(name, *, same_head=False):
    """Return a model's GGUF file. A variant gets Q4_0, with a 6-bit head unless `same_head`."""
    base = base_of(name)
    whole = gguf_copy(base or name, checkpoints.model_folder(base or name))
    if base is None:
        return whole
    path = HOME / f"{base}-q4_0{'-bf16-head' * same_head}.gguf"
    if not path.exists():
        head = ["--output-tensor-type", "bf16", "--token-embedding-type", "bf16"] * same_head
        partial = path.with_suffix(".partial")
        subprocess.run(
            ["llama-quantize", *head, whole, partial, "Q4_0"], check=True, capture_output=True
        )
        partial.rename(path)
    return path


def token_bytes(path, folder):
    """Count the bytes of `path`'s weights that a decode step reads. `folder` has the config."""
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    if path.suffix == ".gguf":
        from gguf import GGUFReader

        sizes = {tensor.name: int(tensor.n_bytes) for tensor in GGUFReader(path).tensors}
    else:
        sizes = dict(size for file in path.glob("*.safetensors") for size in tensor_sizes(file))
    is_tied = not {"lm_head.weight", "output.weight"} & sizes.keys()

    def share(name):
        if ".experts." in name or "_exps." in name:
            return config["num_experts_per_tok"] / config["num_experts"]
        if name.endswith("g_idx"):
            return config["quantization_config"].get("desc_act", True)
        return is_tied or not name.endswith(("embed_tokens.weight", "token_embd.weight"))

    return round(sum(size * share(name) for name, size in sizes.items()))


def read_header(file):
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
    header.pop("__metadata__", None)
    return header


def tensor_sizes(file):
    offsets = {name: tensor["data_offsets"] for name, tensor in read_header(file).items()}
    return [(name, end - start) for name, (start, end) in offsets.items()]

"""Translates Mistral's `params.json` into the keys of a `config.json`."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from server.errors import LaunchError
from server.files import parse

_UNSUPPORTED = ("moe", "vision_encoder", "multimodal", "llama_4_scaling", "use_scaled_rope")


class _MistralYarn(Struct):
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = field(name="beta", default=32.0)
    beta_slow: float = field(name="alpha", default=1.0)
    apply_scale: bool = True


class _MistralParams(Struct):
    """Each field has transformers' name, and is read from the key that Mistral uses."""

    vocab_size: int
    hidden_size: int = field(name="dim")
    intermediate_size: int = field(name="hidden_dim")
    num_hidden_layers: int = field(name="n_layers")
    num_attention_heads: int = field(name="n_heads")
    num_key_value_heads: int | None = field(name="n_kv_heads", default=None)
    head_dim: int | None = None
    rms_norm_eps: float = field(name="norm_eps", default=1e-5)
    rope_theta: float = 10000.0
    max_position_embeddings: int | None = None
    max_seq_len: int = 32768
    sliding_window: int | list[int | None] | None = None  # a list repeats over the layers
    tie_word_embeddings: bool = field(name="tied_embeddings", default=False)
    yarn: _MistralYarn | None = None
    quantization: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None


def params_as_config(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if key := next(filter(content.get, _UNSUPPORTED), None):
        raise LaunchError(
            f"{path} sets {key}, which is not supported. Use a dense Mistral text model."
        )
    params = parse(content, _MistralParams, path)
    config = asdict(params) | {"model_type": "mistral"}
    config["max_position_embeddings"] = params.max_position_embeddings or params.max_seq_len
    if params.quantization:
        method = params.quantization.get("qformat_weight")
        config["quantization_config"] = {"quant_method": "fp8" if method == "fp8_e4m3" else method}
    if yarn := params.yarn:
        scale = None if yarn.apply_scale else 1.0
        config["rope_scaling"] = asdict(yarn) | {"rope_type": "yarn", "attention_factor": scale}
    return config

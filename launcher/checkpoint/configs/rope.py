"""Reads the RoPE settings in any of their spellings, with transformers' defaults."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.core.config import RopeConfig
from server.errors import LaunchError
from server.files import parse

_Positive = Annotated[float, Meta(gt=0, le=1e30)]
_SHARED_KEYS = ("rope_theta", "partial_rotary_factor")  # valid in a block or at the top level
_BLOCKS = ("rope_parameters", "rope_scaling")


class _RopeKeys(Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] | None = None
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: _Positive | None = None
    attn_factor: _Positive = 1.0  # vLLM and SGLang apply it; DeepSeek-R1-0528-Qwen3-8B has one
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


def read_rope(
    content: dict[str, Any], positions: int, default_theta: float, path: Path
) -> tuple[RopeConfig, int]:
    """Return the RoPE config, and the number of positions that the model has with it."""
    parameters = content.get("rope_parameters") or {}
    block = content.get("rope_scaling") or parameters
    if any(isinstance(value, dict) for value in block.values()):
        raise LaunchError(f"{path} sets RoPE by layer type, which is not supported.")
    # Keep the model's theta, which transformers loses when rope_scaling hides rope_parameters.
    merged = {key: parameters.get(key) for key in _SHARED_KEYS}
    merged |= {key: content[key] for key in _SHARED_KEYS if content.get(key) is not None}
    merged |= {key: value for key, value in block.items() if value is not None}
    rope = parse(merged, _RopeKeys, path)

    kind = rope.rope_type or rope.type
    base = RopeConfig(theta=rope.rope_theta or default_theta, fraction=rope.partial_rotary_factor)
    if kind in ("default", "dynamic"):  # dynamic RoPE starts to scale only past `positions`
        return base, positions
    if kind not in ("linear", "llama3", "yarn"):
        raise LaunchError(
            f"{path} has the RoPE type {kind!r}. "
            "Use a model with default, linear, dynamic, llama3 or yarn."
        )
    original = (
        content.get("original_max_position_embeddings")
        or rope.original_max_position_embeddings
        or positions
    )
    factor = rope.factor or (positions / original if kind == "yarn" else None)
    if factor is None:
        raise LaunchError(f"{path} has the RoPE type {kind!r} but no factor. Add it.")
    if kind == "linear":
        return replace(base, kind=kind, factor=factor), int(positions * max(factor, 1))
    base = replace(base, kind=kind, factor=factor, original_max_positions=original)
    if kind == "llama3":
        return replace(
            base, low_freq_factor=rope.low_freq_factor, high_freq_factor=rope.high_freq_factor
        ), positions
    return replace(
        base,
        beta_fast=rope.beta_fast,
        beta_slow=rope.beta_slow,
        truncate=rope.truncate,
        attention_factor=rope.attention_factor or _yarn_attention_factor(rope, factor),
    ), max(positions, int(original * factor))


def override_rope(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` without the RoPE keys that would outrank or contradict the overrides.

    An overriding block replaces the scaling under either name, and keeps the model's theta.
    """
    result = dict(content)
    has_block = any(name in overrides for name in _BLOCKS)
    moved = [key for key in _SHARED_KEYS if has_block or key in overrides]
    for name in _BLOCKS:
        if isinstance(block := content.get(name), dict):
            result |= {key: block[key] for key in moved if block.get(key) is not None}
            result[name] = None if has_block else {k: v for k, v in block.items() if k not in moved}
    return result


def _yarn_attention_factor(rope: _RopeKeys, factor: float) -> float:
    log = math.log(max(factor, 1))
    if rope.mscale > 0 and rope.mscale_all_dim > 0:
        return (0.1 * rope.mscale * log + 1.0) / (0.1 * rope.mscale_all_dim * log + 1.0)
    return (0.1 * log + 1.0) * rope.attn_factor

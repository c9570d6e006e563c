"""Reads the config of compressed-tensors, which may describe FP8 or 4-bit integer weights."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from server.files import parse
from server.layers.quantization.method import QuantConfig, unsupported

_Size = Annotated[int, Meta(gt=0)]


class _WeightScheme(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[_Size, _Size] | None = None
    group_size: int | None = None
    actorder: str | bool | None = None

    @property
    def has_g_idx(self) -> bool:
        """Return False for the orders "weight" and "static", which keep groups contiguous."""
        return self.actorder in (True, "group", "dynamic")


class _ConfigGroup(Struct):
    weights: _WeightScheme | None = None
    format: str | None = None


class _CompressedTensorsConfig(Struct):
    format: str | None = None
    config_groups: dict[str, _ConfigGroup] = {}
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_config(method: str, content: dict[str, Any], path: Path) -> QuantConfig:
    config = parse(content, _CompressedTensorsConfig, path)
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        raise unsupported(path, f"{method} sparsity")
    if config.transform_config:
        raise unsupported(path, f"{method} transforms")
    blocks, schemes = [], []
    for group in config.config_groups.values():
        if (weights := group.weights) is None:
            continue
        schemes.append(weights)
        kind, format = f"{weights.type}{weights.num_bits}", group.format or config.format
        if kind == "int4" and format not in (None, "pack-quantized"):
            raise unsupported(path, f"{method} int4 in the format {format}")
        if kind == "int4" and weights.block_structure:
            raise unsupported(path, f"{method} int4 in blocks")
        if kind == "int4" and weights.strategy == "tensor":
            raise unsupported(path, f"{method} int4 with one scale for a tensor")
        if kind != "int4" and (kind, weights.symmetric) != ("float8", True):
            raise unsupported(path, f"{method} {'' if weights.symmetric else 'asymmetric '}{kind}")
        if format == "mxfp8-quantized":  # its scales are exponents
            raise unsupported(path, f"{method} MXFP8")
        if weights.block_structure:
            blocks.append(weights.block_structure)
        elif weights.group_size and weights.group_size > 0:
            blocks.append((1, weights.group_size))
    if len(types := {weights.type for weights in schemes}) > 1:
        raise unsupported(path, f"{method} int4 and FP8 together")
    if "int" not in types:
        return QuantConfig(method, tuple(blocks))
    return QuantConfig(
        method,
        tuple(blocks),
        "w4a16",
        act_order=any(weights.has_g_idx for weights in schemes),
        has_zeros=not all(weights.symmetric for weights in schemes),
        is_mixed=len({(weights.has_g_idx, weights.symmetric) for weights in schemes}) > 1,
    )

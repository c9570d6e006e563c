"""Reads the config of compressed-tensors, which may describe FP8, INT8, INT4 or NVFP4 weights."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from server.files import parse
from server.layers.parameters import Layout
from server.layers.quantization.method import QuantConfig, unsupported
from server.layers.quantization.packed import NVFP4_GROUP

_Size = Annotated[int, Meta(gt=0)]
_LAYOUTS: dict[str, Layout] = {"float8": "fp8", "int8": "int8", "int4": "w4a16", "float4": "nvfp4"}
_FORMATS = {
    "int8": ("int-quantized", "naive-quantized"),
    "int4": ("pack-quantized",),
    "float4": ("nvfp4-pack-quantized",),
}


class _WeightScheme(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[_Size, _Size] | None = None
    group_size: int | None = None
    actorder: str | bool | None = None

    @property
    def kind(self) -> str:
        return f"{self.type}{self.num_bits}"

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
        if reason := _why_unsupported(weights, group.format or config.format):
            raise unsupported(path, f"{method} {reason}")
        schemes.append(weights)
        if weights.block_structure:
            blocks.append(weights.block_structure)
        elif weights.group_size and weights.group_size > 0:
            blocks.append((1, weights.group_size))
    if len(kinds := {weights.kind for weights in schemes}) > 1:
        raise unsupported(path, f"{method} {' and '.join(sorted(kinds))} together")
    if (layout := _LAYOUTS[kinds.pop()] if kinds else "fp8") != "w4a16":
        return QuantConfig(method, tuple(blocks), layout)
    return QuantConfig(
        method,
        tuple(blocks),
        layout,
        act_order=any(weights.has_g_idx for weights in schemes),
        has_zeros=not all(weights.symmetric for weights in schemes),
        is_mixed=len({(weights.has_g_idx, weights.symmetric) for weights in schemes}) > 1,
    )


def _why_unsupported(weights: _WeightScheme, format: str | None) -> str | None:
    kind = weights.kind
    if kind not in _LAYOUTS or (kind != "int4" and not weights.symmetric):
        return kind if weights.symmetric else f"asymmetric {kind}"
    if format == "mxfp8-quantized":  # its scales are exponents
        return "MXFP8"
    if format and kind in _FORMATS and format not in _FORMATS[kind]:
        return f"{kind} in the format {format}"
    if kind == "float4" and weights.group_size != NVFP4_GROUP:
        return f"float4 in groups other than {NVFP4_GROUP}"
    if kind == "int4" and weights.block_structure:
        return "int4 in blocks"
    if kind == "int4" and weights.strategy == "tensor":
        return "int4 with one scale for a tensor"
    return f"{kind} in act-order" if kind != "int4" and weights.has_g_idx else None

"""4-bit integer weights: AWQ, GPTQ and the W4A16 of compressed-tensors.

All three mean `(value - zero) * scale`, with a zero point and a scale for each output and group of
inputs. They differ only in how values are packed, and `packed.py` keeps each packing as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from server.errors import LaunchError
from server.files import parse
from server.layers.parameters import (
    WORD,
    FourBit,
    OrderedIndices,
    Parameter,
    Part,
    Piece,
    Scale,
)
from server.layers.quantization.method import (
    FLOATS,
    QuantConfig,
    StoredTensors,
    take_typed,
    unsupported,
)
from server.layers.quantization.packed import INPUT_MAJOR, PER_ELEMENT, UNUSED_SCALES, FourBitMethod

if TYPE_CHECKING:
    from server.layers.parameters import Source

_CANONICAL_NAMES = {
    "qweight": "weight",
    "weight_packed": "weight",
    "scales": "weight_scale",
    "qzeros": "weight_zero_point",
    "g_idx": "weight_g_idx",
}
_ZERO_BIASES = {"gptq": 1, "gptq_v2": 0}  # version 1 stores each zero point minus one
_GroupSize = Annotated[int, Meta(ge=-1)]


class _LayerOverride(Struct):
    """GPTQModel's settings for the layers that match a pattern."""

    bits: int = 4
    group_size: _GroupSize | None = None
    desc_act: bool = False


class _Int4Config(Struct):
    bits: int = 4
    group_size: _GroupSize = 128
    version: str | None = None
    backend: str | None = None
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, _LayerOverride | bool | None] | None = None


def read_config(method: str, content: dict[str, Any], path: Path) -> QuantConfig:
    config = parse(content, _Int4Config, path)
    settings: list[_Int4Config | _LayerOverride] = [config]
    for pattern, override in (config.dynamic or {}).items():
        if isinstance(override, _LayerOverride) and not pattern.startswith("-:"):  # "-:" excludes
            settings.append(override)
    for setting in settings:
        if setting.bits != 4:
            raise unsupported(path, f"{method} in {setting.bits} bits")
    if config.pack_dtype.removeprefix("torch.") != "int32":
        raise unsupported(path, f"{method} packed in {config.pack_dtype}")
    blocks = tuple((1, size) for setting in settings if (size := setting.group_size or 0) > 0)
    format = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    if method == "awq":
        if config.backend == "llm-awq":  # llm-awq leaves `version` at its default
            raise unsupported(path, "awq's llm-awq layout")
        version = (config.version or format or "gemm").lower().removeprefix("awqlinearversion.")
        if version != "gemm":
            raise unsupported(path, f"awq's {version} layout")
        return QuantConfig(method, blocks, "awq")
    if (format := (format or "gptq").lower()) not in _ZERO_BIASES:
        raise unsupported(path, f"gptq's {format} layout")
    act_order = any(setting.desc_act for setting in settings)
    return QuantConfig(method, blocks, "gptq", act_order=act_order, zero_bias=_ZERO_BIASES[format])


class Int4Method(FourBitMethod):
    label = "INT4"

    def canonical(self, name: str) -> str:
        module, dot, last = name.rpartition(".")
        return module + dot + _CANONICAL_NAMES.get(last, last)

    def why_unused(self, name: str) -> str | None:
        if name.endswith(".weight_zero_point") and not self.config.has_zeros:
            return "zero points of symmetric weights"
        if name.endswith(".weight_shape"):
            return "shapes, which the config gives"
        return "activation and KV scales" if name.endswith(UNUSED_SCALES) else None

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        name, layout = part.name, self.config.layout
        if len(part.shape) != 2 or stored.take(name).dtype != "int32":
            return super().plan_piece(part, stored)
        (height, width), (outputs_per_word, inputs_per_word) = part.shape, PER_ELEMENT[layout]

        def take(suffix: str, outputs: int, inputs: int) -> Source:
            shape = (inputs, outputs) if layout in INPUT_MAJOR else (outputs, inputs)
            dtypes = FLOATS if suffix == "_scale" else ("int32",)
            return take_typed(stored, name + suffix, dtypes, shape)

        values = take("", -(-height // outputs_per_word), -(-width // inputs_per_word))
        group_size = self._group_size(f"{name}_scale", width, stored)
        groups = -(-width // group_size)
        scale = Scale(take("_scale", height, groups), (1, group_size))
        is_uniform, zeros, indices = not self.config.is_mixed, None, None
        if stored.has(f"{name}_zero_point") or (self.config.has_zeros and is_uniform):
            zeros = take("_zero_point", -(-height // WORD), groups)
        has_indices, ordered = stored.has(g_idx := f"{name}_g_idx"), None
        if self.config.act_order and (has_indices or is_uniform):
            indices = take_typed(stored, g_idx, ("int32",), (width,))
        elif has_indices and stored.take(g_idx).shape != (0,) and groups > 1:
            source = take_typed(stored, g_idx, ("int32", "int64"), (width,))
            ordered = OrderedIndices(source, group_size)
        if layout == "gptq" and stored.has(bias := name.removesuffix("weight") + "bias"):
            stored.take(bias)  # AutoGPTQ saved a bias of zeros for each layer that had none
        four_bit = FourBit(layout, zeros, indices if groups > 1 else None, self.config.zero_bias)
        return Piece(values, part.spans, scale, four_bit=four_bit, ordered=ordered)

    def describe(self, parameters: Sequence[Parameter]) -> str:
        sizes = " and ".join(str(size) for _, size in dict.fromkeys(self.config.blocks))
        groups = f"groups of {sizes}" if sizes else "per-channel scales"
        return f"{self.config.method}, 4 bits, {groups}" + ", act-order" * self.config.act_order

    def _group_size(self, scales: str, width: int, stored: StoredTensors) -> int:
        """Infer the group size from the number of scales: a configured size, or the full width."""
        shape = stored.take(scales).shape
        groups = shape[0] if self.config.layout in INPUT_MAJOR else shape[-1]
        for size in (width, *(size for _, size in self.config.blocks)):
            if -(-width // size) == groups:
                return size
        raise LaunchError(
            f"{stored.where(scales)} has {groups} groups for {width} inputs, which the group_size "
            f"in {stored.config_name} does not give. Check that the config and the weights are of "
            "the same model."
        )

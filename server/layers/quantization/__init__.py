"""Quantization methods. A module says what one stores, how that shards, and how it multiplies.

None imports torch, and each is imported only for a checkpoint that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from server.errors import LaunchError
from server.layers.linear import LinearWeight, UnquantizedWeight
from server.layers.parameters import (
    Layout,
    Parameter,
    ParameterSpec,
    Part,
    Piece,
    Source,
    row_major,
)

if TYPE_CHECKING:
    from server.core.config import ExpertsConfig
    from server.core.device import Device
    from server.core.kernels import RoutedExperts
    from server.layers.weights import Weights

MODULES = {  # that which reads a config, by its `quant_method`
    "awq": "int4",
    "gptq": "int4",
    "compressed-tensors": "compressed_tensors",
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "modelopt": "fp8",
}
FLOATS = ("float64", "float32", "bfloat16", "float16")


class QuantConfig(Struct, frozen=True):
    """What a config says. Which tensors are quantized, the headers say."""

    method: str
    blocks: tuple[tuple[int, int], ...] = ()  # the sizes of scale block that it names
    layout: Layout = "fp8"
    act_order: bool = False  # each input's group is listed
    has_zeros: bool = True
    is_mixed: bool = False  # only some layers have those lists, or zero points
    zero_bias: int = 0  # added to each stored zero point


class StoredTensors(Protocol):
    """A checkpoint's tensors, by the names that a `Part` uses."""

    config_name: str
    interleaved: int  # the head size, if rotary rows are stored as RoPE pairs

    def has(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Source:
        """Marks it as used. Raises if it is missing, or has another shape."""

    def where(self, name: str) -> str:
        """Its name and file, for a message."""


class QuantMethod:
    """As it stands, no quantization. The front plans with it, and then each rank lays out."""

    def __init__(self, config: QuantConfig | None = None, layout: Sequence[Parameter] = ()) -> None:
        """Only building a model needs the `layout`."""
        self.config = config
        self.packings = {each.name: each.packing for each in layout if each.packing}

    def canonical(self, name: str) -> str:
        """With the quantized values under `.weight`, and what goes with them under `.weight_*`."""
        return name

    def why_unused(self, name: str) -> str | None:
        """For a stored tensor that this method expects, and has no use for."""
        return None

    def plan(self, spec: ParameterSpec, stored: StoredTensors, dtype: str) -> list[Parameter]:
        """What fills one parameter of the spec."""
        is_fused = spec.fused and stored.has(spec.fused[0].name)
        pieces = tuple(
            replace(self.plan_piece(part, stored), interleaved=stored.interleaved * part.rotary)
            for part in (spec.fused if is_fused else spec.parts)
        )
        return [Parameter(spec.name, spec.kind, dtype, pieces)]

    def plan_piece(self, part: Part, stored: StoredTensors) -> Piece:
        module = part.name.removesuffix("weight")
        for name in (f"{module}qweight", f"{module}weight_packed"):
            if self.config is None and stored.has(name):
                raise LaunchError(
                    f"{stored.where(name)} is quantized, but {stored.config_name} has no "
                    "quantization_config. Copy it there from the quantizer's own config file."
                )
        source = take_part(part, stored)
        if source.dtype.startswith("float8") and self.config is None:
            raise LaunchError(
                f"{stored.where(part.name)} is FP8, but {stored.config_name} has no "
                "quantization_config, so no weight_scale is read. Export the model again, with its "
                "scales and config."
            )
        if source.dtype not in FLOATS:
            raise unsupported_type(stored.where(part.name), source.dtype)
        return Piece(source, part.spans)

    def describe(self, parameters: Sequence[Parameter]) -> str:
        """For `--dry-run`."""
        return "none"

    def lay_out(self, parameters: Sequence[Parameter], device: Device) -> list[Parameter]:
        """The parameters as this device keeps them."""
        return list(parameters)

    def summarize(self, layout: Sequence[Parameter], *, required: bool) -> list[str]:
        """Lines for the log. If `required`, refuses a layout in which nothing stays quantized."""
        return []

    def linear_weight(self, weights: Weights, name: str) -> LinearWeight:
        if f"{weights.prefix}{name}.0" not in self.packings:
            return UnquantizedWeight(weights.blocks(name), weights.kernels)
        from server.layers.quantization.packed import packed_weight

        return packed_weight(weights, name)

    def experts(self, weights: Weights, config: ExpertsConfig) -> RoutedExperts:
        if f"{weights.prefix}down.0" not in self.packings:
            gate_up, down = weights.blocks("gate_up"), weights.blocks("down")
            return weights.kernels.experts(config, gate_up, down)
        from server.layers.quantization.packed import packed_experts

        return packed_experts(weights, config)


def take_part(part: Part, stored: StoredTensors) -> Source:
    source = stored.take(part.name, part.shape)
    return as_matrix(source, part.name, stored) if part.rows else source


def take_typed(
    stored: StoredTensors, name: str, dtypes: Sequence[str], shape: tuple[int, ...] | None = None
) -> Source:
    source = stored.take(name, shape)
    if source.dtype not in dtypes:
        raise LaunchError(
            f"{stored.where(name)} has the type {source.dtype}, and not {' or '.join(dtypes)}. "
            "Export the model again."
        )
    return source


def as_matrix(stack: Source, name: str, stored: StoredTensors) -> Source:
    """A stack of matrices as one tall one."""
    if stack.stride != row_major(stack.shape):
        raise LaunchError(
            f"{stored.where(name)} was saved as a view of other strides. "
            "Save the model again, as safetensors."
        )
    count, height, width = stack.shape
    return replace(stack, shape=(count * height, width), stride=(width, 1))


def read_quantization(content: dict[str, Any] | None, path: Path) -> QuantConfig | None:
    if not content:
        return None
    method = content.get("quant_method", "bitsandbytes" if "load_in_8bit" in content else None)
    if method is None and "quant_algo" in content:
        method = "modelopt"
    if not isinstance(method, str) or (method := method.lower()) not in MODULES:
        raise unsupported(path, str(method or "an unnamed method"))
    config: QuantConfig = _module(MODULES[method]).read_config(method, content, path)
    return config


def quant_method(config: QuantConfig | None, layout: Sequence[Parameter] = ()) -> QuantMethod:
    if config is None:
        return QuantMethod()
    method: QuantMethod = _module("fp8" if config.layout == "fp8" else "int4").Method(
        config, layout
    )
    return method


def unsupported(path: Path, what: str) -> LaunchError:
    return LaunchError(
        f"{path} is quantized with {what}, which is not supported. "
        "Use the model's 4-bit AWQ, GPTQ or W4A16 checkpoint, its FP8 (e4m3) one, or the "
        "unquantized one."
    )


def unsupported_type(where: str, dtype: str) -> LaunchError:
    return LaunchError(
        f"{where} has the type {dtype}, which is not supported. "
        "Use a checkpoint in bfloat16, float16, float32 or FP8 e4m3."
    )


def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")

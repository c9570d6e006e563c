"""The base class of the quantization methods, and their helpers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from msgspec.structs import replace

from server.errors import LaunchError
from server.layers.linear import LinearWeight, UnquantizedWeight
from server.layers.parameters import Layout, Parameter, ParameterSpec, Part, Piece, Source

if TYPE_CHECKING:
    from server.core.config import ExpertsConfig
    from server.core.device import Device
    from server.core.kernels import RoutedExperts
    from server.layers.weights import Weights

FLOATS = ("float64", "float32", "bfloat16", "float16")


class QuantConfig(Struct, frozen=True):
    """A parsed `quantization_config`. The files' headers say which tensors are quantized."""

    method: str
    blocks: tuple[tuple[int, int], ...] = ()  # the shapes of the blocks that share a scale
    layout: Layout = "fp8"
    act_order: bool = False  # a g_idx tensor gives each input's group
    has_zeros: bool = True
    is_mixed: bool = False  # only some layers have g_idx or zero points
    zero_bias: int = 0  # added to each stored zero point


class StoredTensors(Protocol):
    """A checkpoint's tensors, looked up by the names that `Part` uses."""

    config_name: str
    interleaved: int  # the head size, if rotary rows are stored as RoPE pairs

    def has(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Source:
        """Return a tensor and mark it as used. Raise if it is missing or has another shape."""

    def where(self, name: str) -> str:
        """Return a tensor's name and file, for an error message."""


class QuantMethod:
    """How weights are stored and multiplied. This base class handles unquantized weights.

    The front process calls `plan`. Each rank then calls `lay_out`, allocates the result, and builds
    its layers with `linear_weight` and `experts`.
    """

    def __init__(self, config: QuantConfig | None = None, layout: Sequence[Parameter] = ()) -> None:
        self.config = config
        self.packings = {weight.name: weight.packing for weight in layout if weight.packing}

    def canonical(self, name: str) -> str:
        """Rename quantized values to `.weight`, and their scales and such to `.weight_*`."""
        return name

    def why_unused(self, name: str) -> str | None:
        """Describe a stored tensor that this method expects and ignores; otherwise return None."""
        return None

    def plan(self, spec: ParameterSpec, stored: StoredTensors, dtype: str) -> list[Parameter]:
        """Find the stored tensors that fill one parameter."""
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
        piece = take_part(part, stored)
        source = piece.source
        if source.dtype.startswith("float8") and self.config is None:
            raise LaunchError(
                f"{stored.where(part.name)} is FP8, but {stored.config_name} has no "
                "quantization_config, so no weight_scale is read. Export the model again, with its "
                "scales and config."
            )
        if source.dtype not in FLOATS:
            raise unsupported_type(stored.where(part.name), source.dtype)
        return piece

    def describe(self, parameters: Sequence[Parameter]) -> str:
        """Describe the quantization for `--dry-run`."""
        return "none"

    def lay_out(self, parameters: Sequence[Parameter], device: Device) -> list[Parameter]:
        """Return the parameters in the form that `device` keeps in memory."""
        return list(parameters)

    def summarize(self, layout: Sequence[Parameter], *, required: bool) -> list[str]:
        """Return log lines about `layout`. If `required`, raise unless a matrix stays quantized."""
        return []

    def linear_weight(self, weights: Weights, name: str) -> LinearWeight:
        return UnquantizedWeight(weights.blocks(name), weights.kernels)

    def experts(self, weights: Weights, config: ExpertsConfig) -> RoutedExperts:
        return weights.kernels.experts(config, weights.blocks("gate_up"), weights.blocks("down"))


def take_part(part: Part, stored: StoredTensors) -> Piece:
    """Return the block of a stored tensor that `part` describes, with no scale."""
    if not is_transposed(part, stored):
        source = stored.take(part.name, part.shape)
        return Piece(as_matrix(source, part.name, stored) if part.rows else source, part.spans)
    (count, height, width), ((start, stop), columns) = part.shape, part.spans
    source = transposed_expert(stored.take(part.name, (count, width, height)), part)
    return Piece(source, ((start % height, start % height + stop - start), columns))


def is_transposed(part: Part, stored: StoredTensors) -> bool:
    """Return True for a stack of experts that is stored as [experts, inputs, outputs].

    Qwen3-VL's published mixtures are, and only the shapes say so. A stack of square matrices
    follows the layer's other stack, whose matrices then cannot be square.
    """
    if not part.rows:
        return False
    name, (count, height, width) = part.name, part.shape
    if height == width:
        layer, _, last = name.rpartition(".")
        if last == "down_proj":
            name, height = f"{layer}.gate_up_proj", 2 * height
        else:
            name, width = f"{layer}.down_proj", width // 2
    return stored.has(name) and stored.take(name).shape == (count, width, height)


def transposed_expert(stack: Source, part: Part) -> Source:
    """View the expert that `part` lies in as [outputs, inputs], in a transposed stack."""
    start = part.spans[0][0] // part.shape[1] * stack.stride[0]
    return replace(stack, shape=stack.shape[:0:-1], stride=stack.stride[:0:-1], start=start)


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
    """View a contiguous stack of matrices as one tall matrix."""
    count, height, width = stack.shape
    if stack.stride != (height * width, width, 1):
        raise LaunchError(
            f"{stored.where(name)} was saved as a view of other strides. "
            "Save the model again, as safetensors."
        )
    return replace(stack, shape=(count * height, width), stride=(width, 1))


def unsupported(path: Path, what: str) -> LaunchError:
    return LaunchError(
        f"{path} is quantized with {what}, which is not supported. "
        "Use the model's 4-bit AWQ, GPTQ, W4A16 or NVFP4 checkpoint, its FP8 (e4m3) or W8A8 one, "
        "or the unquantized one."
    )


def unsupported_type(where: str, dtype: str) -> LaunchError:
    return LaunchError(
        f"{where} has the type {dtype}, which is not supported. "
        "Use a checkpoint in bfloat16, float16, float32 or FP8 e4m3."
    )

"""The base class of the model families, and the one place that imports them."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from server.core.config import ModelConfig
from server.errors import LaunchError
from server.files import parse
from server.layers.attention import Attention, TokenMixer
from server.layers.mlp import GatedMlp, Mlp
from server.models import families

Window = Annotated[int, Meta(ge=0)]


class _LayerTypes(Struct):
    num_hidden_layers: int
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class LayerSpec(NamedTuple):
    """The classes of one layer's blocks. Each class declares its parameters before it is built."""

    attention: type[TokenMixer] = Attention
    mlp: type[Mlp] = GatedMlp
    window: int = 0


class Family:
    """A dense decoder with no biases, unless a subclass says otherwise.

    In every method, `content` is the parsed `config.json`, and `path` is its path for messages.
    """

    class_prefix: ClassVar[str]  # the "Llama" of LlamaForCausalLM
    defaults: ClassVar[dict[str, Any]] = {}  # transformers' values for keys that a file omits
    default_theta: ClassVar[float] = 10000.0  # of RoPE
    partial_rotary: ClassVar[bool] = False  # whether transformers applies partial_rotary_factor
    has_mtp: ClassVar[bool] = False  # its checkpoints may have a multi-token-prediction layer
    # For a family that may have a vision tower: transformers' values for the keys about images.
    vision_defaults: ClassVar[dict[str, Any]] = {}

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        """Apply the family's own config keys to `config`, which has the common ones."""
        return config

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        """Return each layer's sliding window or 0, or an empty list if no layer has one."""
        return []

    def layer(self, config: ModelConfig, index: int) -> LayerSpec:
        return LayerSpec(window=config.windows[index] if config.windows else 0)


def sliding_layers(content: dict[str, Any], path: Path) -> list[bool] | None:
    """Return whether each layer has a sliding window, or None if there is no `layer_types`."""
    keys = parse(content, _LayerTypes, path)
    if keys.layer_types is None:
        return None
    return layers_of_type("sliding_attention", keys.layer_types, keys.num_hidden_layers, path)


def layers_of_type(wanted: str, layer_types: Sequence[str], count: int, path: Path) -> list[bool]:
    if len(layer_types) < count:
        raise LaunchError(
            f"{path} has {count} layers, but {len(layer_types)} layer_types. "
            "Give one for each layer."
        )
    return [layer_type == wanted for layer_type in layer_types[:count]]


def find_family(model_type: str) -> Family | None:
    """Import the module of `families` that is named `model_type`, and no other family."""
    module = f"{families.__name__}.{model_type}"
    if not (model_type.isidentifier() and model_type[0] != "_" and find_spec(module)):
        return None
    family: Family = import_module(module).FAMILY
    return family


def all_families() -> Iterator[tuple[str, Family]]:
    import pkgutil  # needed only when a config has no known model_type

    for module in pkgutil.iter_modules(families.__path__):
        if family := find_family(module.name):
            yield module.name, family

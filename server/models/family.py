"""What sets one family of models apart. Each is a module in `families`, named by `model_type`."""

from collections.abc import Iterator, Mapping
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
    """Each block lists its own parameters, and is then built from them."""

    attention: type[TokenMixer] = Attention
    mlp: type[Mlp] = GatedMlp
    window: int = 0


class Family:
    """As it stands, a dense decoder with no biases. `content` is all of `config.json`."""

    class_prefix: ClassVar[str]  # transformers', as in LlamaForCausalLM
    defaults: ClassVar[Mapping[str, object]] = {}  # transformers', for keys that a file leaves out
    partial_rotary: ClassVar[bool] = False  # whether transformers applies partial_rotary_factor
    has_mtp: ClassVar[bool] = False  # its checkpoints may have the layer of `server.models.mtp`

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        """Adds the family's own keys to those that all share."""
        return config

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        """Each layer's sliding window, or 0. It may be empty if none has one."""
        return []

    def layer(self, config: ModelConfig, index: int) -> LayerSpec:
        return LayerSpec(window=config.windows[index] if config.windows else 0)


def sliding_layers(content: dict[str, Any], path: Path) -> list[bool] | None:
    """Whether each layer has the window, if the config has `layer_types`."""
    keys = parse(content, _LayerTypes, path)
    if (types := keys.layer_types) is None:
        return None
    if len(types) < keys.num_hidden_layers:
        raise LaunchError(
            f"{path} has {keys.num_hidden_layers} layers, but {len(types)} layer_types. "
            "Give one for each layer."
        )
    return [kind == "sliding_attention" for kind in types[: keys.num_hidden_layers]]


def find_family(model_type: str) -> Family | None:
    """Imports that family alone."""
    module = f"{families.__name__}.{model_type}"
    if not (model_type.isidentifier() and model_type[0] != "_" and find_spec(module)):
        return None
    family: Family = import_module(module).FAMILY
    return family


def all_families() -> Iterator[tuple[str, Family]]:
    import pkgutil

    for module in pkgutil.iter_modules(families.__path__):
        if family := find_family(module.name):
            yield module.name, family

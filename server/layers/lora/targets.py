"""The linear layers that adapters can target, under PEFT's names. Does not import torch."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, Protocol

from server.core.config import ModelConfig
from server.layers.parameters import ParameterSpec, Part, Span


class Adaptable(Protocol):
    """The part of a `ModelSpec` that says which matrices a model has."""

    @property
    def config(self) -> ModelConfig: ...

    def parameters(self) -> Iterator[ParameterSpec]: ...


class Module(NamedTuple):
    """A matrix that PEFT can adapt, and one rank's shard of it."""

    name: str  # transformers' name, without the `model.` prefix
    shape: tuple[int, ...]
    rows: tuple[Span, ...]
    columns: Span

    @property
    def kind(self) -> str:
        """Return the last component of the name, such as `q_proj`."""
        return self.name.rpartition(".")[2]

    @property
    def height(self) -> int:
        return sum(stop - start for start, stop in self.rows)

    @property
    def width(self) -> int:
        return self.columns[1] - self.columns[0]


def find_targets(spec: Adaptable, kinds: tuple[str, ...] = ()) -> dict[str, list[Module]]:
    """Map each linear layer to the modules that it fuses. `kinds`, if given, filters the layers."""
    config, targets = spec.config, {}
    for parameter in spec.parameters():
        if parameter.kind == "linear":
            targets[parameter.name.removesuffix(".weight")] = _modules(parameter.parts)
        elif parameter.kind == "embedding" and config.head == "tokens" and config.tied_head:
            targets["embed"] = _modules((parameter.parts[0]._replace(name="lm_head"),))
    return {
        name: modules
        for name, modules in targets.items()
        if not kinds or any(module.kind in kinds for module in modules)
    }


def _modules(parts: tuple[Part, ...]) -> list[Module]:
    modules = []
    for name, group in groupby(parts, lambda part: part.name):
        shards = list(group)
        rows = tuple(part.spans[0] for part in shards)
        modules.append(
            Module(name.removesuffix(".weight"), shards[0].shape, rows, shards[0].spans[1])
        )
    return modules

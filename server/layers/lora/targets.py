"""The layers that adapters can target, under PEFT's names. Does not import torch."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple, Protocol

from server.core.config import ModelConfig
from server.layers.parameters import ParameterSpec, Part, Span

EMBEDDING, HEAD, EXPERTS = "embed_tokens", "lm_head", "experts"
ON_REQUEST = (EMBEDDING, EXPERTS)  # these kinds are large, so adapter slots omit them by default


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
    experts: int = 1  # how many such matrices are stacked

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def rank_factor(self) -> int:
        """Return 2 for the experts' gate and up, which PEFT fuses at twice the adapter's rank."""
        return 2 if self.name.endswith(".gate_up_proj") else 1

    @property
    def height(self) -> int:
        return sum(stop - start for start, stop in self.rows)

    @property
    def width(self) -> int:
        return self.columns[1] - self.columns[0]


def kind_of(name: str) -> str:
    """Return "experts" for a routed expert, or else the name's last component, such as `q_proj`."""
    return EXPERTS if ".experts." in name else name.rpartition(".")[2]


def find_targets(spec: Adaptable, kinds: Collection[str] | None = None) -> dict[str, list[Module]]:
    """Map each layer to the modules that it fuses. `kinds`, if given, filters the layers."""
    config, targets = spec.config, {}
    for parameter in spec.parameters():
        if parameter.kind == "linear":
            targets[parameter.name.removesuffix(".weight")] = _modules(parameter.parts)
        elif parameter.kind == "experts":
            assert config.experts is not None
            targets[parameter.name] = [_stacked_experts(parameter.parts, config.experts.count)]
        elif parameter.kind == "embedding":
            # A lookup is a linear layer whose input is one-hot, so its matrix is transposed.
            table = parameter.parts[0]
            tokens, hidden = table.spans
            targets[EMBEDDING] = [Module(EMBEDDING, table.shape[::-1], (hidden,), tokens)]
            if config.head == "tokens" and config.tied_head:
                targets["embed"] = _modules((table._replace(name=HEAD),))
    return {
        name: modules
        for name, modules in targets.items()
        if kinds is None or any(module.kind in kinds for module in modules)
    }


def separate_experts(module: Module, expert: int) -> list[Module]:
    """Return one expert's own modules, as transformers 4 has them: gate and up, or down."""
    prefix, _, fused = module.name.rpartition(".")
    names = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
    shape = module.shape[0] // len(names), module.shape[1]
    return [
        Module(f"{prefix}.{expert}.{name}", shape, module.rows[:1], module.columns)
        for name in names
    ]


def _stacked_experts(parts: tuple[Part, ...], count: int) -> Module:
    first, fused = parts[0], len(parts) // count
    (height, width), ((start, stop), columns) = first.shape, first.spans
    prefix = first.name.partition(".experts.")[0]
    name = f"{prefix}.experts.{'gate_up_proj' if fused == 2 else 'down_proj'}"
    rows = tuple((i * height + start, i * height + stop) for i in range(fused))
    return Module(name, (fused * height, width), rows, columns, count)


def _modules(parts: tuple[Part, ...]) -> list[Module]:
    modules = []
    for name, group in groupby(parts, lambda part: part.name):
        shards = list(group)
        rows = tuple(part.spans[0] for part in shards)
        modules.append(
            Module(name.removesuffix(".weight"), shards[0].shape, rows, shards[0].spans[1])
        )
    return modules

"""Matches the tensors in an adapter's header to the base model's modules, for `AdapterFolder`."""

import re
from collections import defaultdict
from collections.abc import Mapping

from launcher.checkpoint.adapters.config import MERGE, AdapterConfig
from launcher.checkpoint.formats.names import TensorNames
from launcher.checkpoint.plan import AdaptedModule, StoredTensor
from launcher.checkpoint.snapshot import Snapshot
from server.errors import LaunchError
from server.layers.lora.targets import (
    EMBEDDING,
    EXPERTS,
    HEAD,
    Module,
    find_targets,
    kind_of,
    separate_experts,
)
from server.layers.quantization.method import FLOATS
from server.models.spec import ModelSpec

_PEFT_PREFIX = "base_model.model."
# In both patterns, a raw state dict has the adapter's name too.
_MATRIX = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.\w+)??(?:\.weight)?")
_WHOLE = re.compile(
    rf"({EMBEDDING}|{HEAD})(\.base_layer|\.original_module|\.modules_to_save(?:\.\w+)?)?\.weight"
)
# PEFT wraps a layer's experts once for each of their parameters, and names neither.
_STACK = re.compile(r"(.+\.experts)(?:\.base_layer)*")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")
_RANK_LIMIT = 1024  # the limit of --max-lora-rank

_Pair = dict[str, StoredTensor]  # keyed by "A" and "B"


def target_modules(base: Snapshot) -> dict[str, Module]:
    groups = find_targets(ModelSpec(base.config)).values()
    return {module.name: module for group in groups for module in group}


class AdapterContents:
    """Invariant: a module is in at most one of `saved` and `copies`."""

    def __init__(self, tensors: list[StoredTensor], config: AdapterConfig, base: Snapshot) -> None:
        self._config, self._base, self._targets = config, base, target_modules(base)
        self.modules: dict[str, AdaptedModule] = {}  # keyed by the module's name in the model
        self.rank = 0  # the --max-lora-rank that it needs
        self.saved: dict[str, StoredTensor] = {}  # the embedding or the head, if it was trained
        # PEFT also saves the base model's own matrices, and loads them over the served ones.
        self.copies: dict[str, StoredTensor] = {}
        self.vision: list[StoredTensor] = []  # these change the vision tower, unless they are zero
        for stored, pair in self._classify(tensors).items():
            self._add_module(stored, pair)
        self._tie()
        if not (self.modules or self.saved):
            cause = f"only the vision tower's. {MERGE}" if self.vision else "no LoRA matrices."
            raise LaunchError(f"Its file has {cause}")
        self._check_complete()

    @property
    def kinds(self) -> set[str]:
        return set(map(kind_of, self.modules))

    def _classify(self, tensors: list[StoredTensor]) -> Mapping[str, _Pair]:
        """Return the LoRA matrices by stored module name. Record whole and vision tensors."""
        names, pairs = TensorNames(), defaultdict[str, _Pair](dict)
        for tensor in tensors:
            name = names.canonical(tensor.name)
            matrix = _MATRIX.fullmatch(tensor.name.removeprefix(_PEFT_PREFIX))
            if name.startswith("visual."):
                if not matrix or matrix[2] == "B":
                    self.vision.append(tensor)
            elif names.why_unused(tensor.name):
                continue
            elif matrix:
                pairs[matrix[1]][matrix[2]] = tensor
            elif (whole := _WHOLE.fullmatch(name)) and whole[1] in self._targets:
                self._add_whole(whole[1], whole[2] or "", tensor)
            else:
                raise LaunchError(
                    f"It has {tensor.name}, which is not a LoRA matrix, the embedding or the "
                    f"head. {MERGE}"
                )
        return pairs

    def _add_whole(self, module: str, wrapper: str, tensor: StoredTensor) -> None:
        vocab_size, hidden_size = self._base.config.vocab_size, self._base.config.hidden_size
        _check_values(tensor.name, tensor)
        if tensor.shape[1:] != (hidden_size,):
            shapes = f"{list(tensor.shape)}, not {[vocab_size, hidden_size]}"
            raise self._wrong_base_error(f"Its {module} is {shapes}")
        if tensor.shape[0] != vocab_size:
            raise LaunchError(
                f"Its {module} has {tensor.shape[0]} tokens, and the model has {vocab_size}, so "
                f"the vocabulary was resized for training. {MERGE}"
            )
        if wrapper.startswith(".modules_to_save") or (not wrapper and self._config.saves(module)):
            self.saved[module] = tensor
        elif wrapper != ".original_module":  # PEFT runs that one only with the adapter disabled
            self.copies[module] = tensor

    def _tie(self) -> None:
        """Follow PEFT: a copy stays tied, and a trained matrix does so only if the config asks."""
        if self._base.config.tied_head and HEAD in self._targets:
            for module, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
                if module in self.saved and self._config.ensure_weight_tying:
                    self.saved.setdefault(other, self.saved[module])
                if module in self.copies:
                    self.copies.setdefault(other, self.copies[module])
        self.copies = {name: copy for name, copy in self.copies.items() if name not in self.saved}

    def _add_module(self, stored: str, pair: _Pair) -> None:
        if missing := {"A", "B"} - pair.keys():
            raise LaunchError(f"Its file lacks lora_{missing.pop()} for {stored}.")
        a, b = pair["A"], pair["B"]
        for tensor in (a, b):
            _check_values(stored, tensor)
        shape = b.shape[:1] + a.shape[1:]
        module, key = self._find_module(stored, shape)
        rank = self._config.rank(key)
        if shape != module.shape:
            raise self._wrong_base_error(f"Its {stored} is {list(shape)}, not {list(module.shape)}")
        if a.shape[:1] + b.shape[1:] != (rank * module.experts,) * 2:
            each = f" for each of {module.experts} experts" * (module.experts > 1)
            raise LaunchError(
                f"Its config gives {stored} the rank {rank}{each}, but its matrices are "
                f"{list(a.shape)} and {list(b.shape)}. The files are of different saves: copy the "
                "adapter again."
            )
        self.rank = max(self.rank, -(-rank // module.rank_factor))
        if self.rank > _RANK_LIMIT:
            raise LaunchError(f"{stored} has the rank {rank}, past {_RANK_LIMIT}. {MERGE}")
        if module.name in self.modules:
            raise LaunchError(f"It changes {module.name} twice. Save one adapter in each folder.")
        self.modules[module.name] = AdaptedModule(a, b, rank, self._config.scale(key))

    def _find_module(self, stored: str, shape: tuple[int, ...]) -> tuple[Module, str]:
        """Return the module that a pair changes, and its name in the config's patterns."""
        name = TensorNames().canonical(stored)
        if stack := _STACK.fullmatch(stored):
            if stacks := self._stacks(TensorNames().canonical(stack[1])):
                module = self._stack_of_shape(stored, stacks, shape)
                return module, f"{stack[1]}.{module.name.rpartition('.')[2]}"
        elif expert := _EXPERT.fullmatch(name):
            for stacked in self._stacks(expert[1]):
                for module in separate_experts(stacked, index := int(expert[2])):
                    if module.name == name and index < stacked.experts:
                        return module, stored
        elif name in self._targets and kind_of(name) != EXPERTS:
            return self._targets[name], self._config.pattern_key(stored)
        raise self._wrong_base_error(f"It changes {stored}, which the model lacks")

    def _stacks(self, experts: str) -> list[Module]:
        names = f"{experts}.gate_up_proj", f"{experts}.down_proj"
        return [self._targets[name] for name in names if name in self._targets]

    def _stack_of_shape(self, stored: str, stacks: list[Module], shape: tuple[int, ...]) -> Module:
        shapes = [module.shape for module in stacks]
        if shape in shapes:
            return stacks[shapes.index(shape)]
        if shape[::-1] in shapes:
            raise LaunchError(
                f"Its {stored} has A and B the other way round, as some older versions of PEFT "
                f"saved stacked experts. {MERGE} Use that version of PEFT to merge it."
            )
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise self._wrong_base_error(f"Its {stored} is {list(shape)}, not {expected}")

    def _check_complete(self) -> None:
        """Detect a missing matrix, and a wrong base model whose shapes fit but with more layers."""
        for name in (EMBEDDING, HEAD):
            if self._config.saves(name) and name in self._targets and name not in self.saved:
                raise LaunchError(
                    f"Its modules_to_save has {name}, which its file lacks. Save the adapter again."
                )
        for experts in {expert[1] for expert in map(_EXPERT.fullmatch, self.modules) if expert}:
            if any(stack.name in self.modules for stack in self._stacks(experts)):
                raise LaunchError(f"It changes {experts} both stacked and one by one. {MERGE}")
        kinds = self.kinds.intersection(self._config.targets_in_every_layer()) - {HEAD}
        last = [name for name, module in self._targets.items() if module.kind in kinds][-1:]
        if last and last[0] not in self.modules:
            raise self._wrong_base_error(f"Its layers end before {last[0]}")

    def _wrong_base_error(self, symptom: str) -> LaunchError:
        named = self._config.base_model_name_or_path
        return LaunchError(
            f"{symptom}, so it is for another base model than {self._base.options.model_path}. "
            f"Serve it on {named or 'the model that it was trained on'}."
        )


def _check_values(name: str, tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOATS:
        raise LaunchError(f"{name} is stored as {tensor.dtype}, not as floats.")
    if 0 in tensor.shape:
        raise LaunchError(
            f"{name} is empty, as in ZeRO-3 or FSDP shards that were never gathered. "
            "Gather the weights, and save the adapter again."
        )

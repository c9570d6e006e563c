"""Finds an adapter, and checks its config and header against the base model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from launcher.checkpoint.adapters.base_name import check_base_name
from launcher.checkpoint.adapters.config import MERGE, read_adapter_config
from launcher.checkpoint.adapters.head_copy import check_head_copy
from launcher.checkpoint.checkpoint import as_launch_error
from launcher.checkpoint.formats.names import TensorNames
from launcher.checkpoint.formats.safetensors import read_header
from launcher.checkpoint.plan import AdaptedModule, AdapterPlan, LoraCapacity, StoredTensor
from launcher.checkpoint.snapshot import Snapshot
from launcher.checkpoint.sources.locate import open_repository
from launcher.host import format_bytes
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.layers.lora.targets import Module, find_targets
from server.layers.quantization.method import FLOATS
from server.models.spec import ModelSpec

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")  # a raw state dict adds a name
_DEFAULT_MAX_RANK = 16
_RANK_LIMIT = 1024  # the limit of --max-lora-rank


class AdapterFolder:
    """An adapter that fits its base model. Creating one blocks, and reads no weight."""

    def __init__(self, name: str, path: str, base: Snapshot, *, refresh: bool = False) -> None:
        """With `refresh`, ask the hub or the store for its current version, as an update does."""
        self.name, self._base = name, base
        self._head_copy: StoredTensor | None = None
        self.modules: dict[str, AdaptedModule] = {}  # keyed by the module's name in the model
        with self._naming_errors():
            self._open(path, refresh)
            self._plan(read_header(self._file, partial(self._repository.head, _WEIGHTS)))

    @property
    def _kinds(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.modules}

    @property
    def rank(self) -> int:
        return max(module.rank for module in self.modules.values())

    def describe(self) -> str:
        kinds = ", ".join(sorted(self._kinds))
        return f"{self.name}: rank {self.rank} on {kinds} ({format_bytes(self._file.size)})"

    def check_fits(self, capacity: LoraCapacity) -> None:
        if self.rank > capacity.max_rank:
            raise LaunchError(
                f"The adapter {self.name} has the rank {self.rank}, and the slots hold "
                f"{capacity.max_rank}. Start the server with --max-lora-rank {self.rank}."
            )
        if others := self._kinds - {*capacity.kinds}:
            raise LaunchError(
                f"The adapter {self.name} changes {', '.join(sorted(others))}, which "
                "--lora-target-modules leaves out."
            )

    def fetch(self, progress: Progress) -> AdapterPlan:
        """Download the weights if they are remote, and return the plan for the ranks."""
        with as_launch_error():
            # Stat it again even if nothing is downloaded: it may have been cached meanwhile.
            if self._repository.is_remote:
                self._repository.fetch([_WEIGHTS], progress)
                self._file = self._repository.stat(_WEIGHTS)
        if self._head_copy:
            with self._naming_errors():
                served = self._base.weights.checkpoints[0]
                check_head_copy(self._file, self._head_copy, served, progress)
        self._repository.make_current(replace=True)
        return AdapterPlan(self.name, self._file, self.modules)

    def release(self) -> None:
        """Free the file, if it was downloaded into memory."""
        self._repository.release()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            with as_launch_error():
                yield
        except LaunchError as error:
            raise LaunchError(f"The adapter {self.name}: {error}") from error

    def _open(self, path: str, refresh: bool) -> None:
        self._repository = repository = open_repository(
            path,
            self._base.options,
            refresh=refresh,
            small_files=re.escape(_CONFIG),
            is_usable=lambda cached: cached.has(_CONFIG) and cached.has(_WEIGHTS),
        )
        if not repository.has(_CONFIG):
            raise LaunchError(
                f"{repository.folder} has no {_CONFIG}. Give the folder that PEFT saved."
            )
        self._config = read_adapter_config(repository.folder / _CONFIG)
        if not repository.has(_WEIGHTS):
            pickle = ", and adapter_model.bin is not read" * repository.has("adapter_model.bin")
            raise LaunchError(
                f"{repository.folder} has no {_WEIGHTS}{pickle}. Save the adapter again with PEFT."
            )
        self._file = repository.stat(_WEIGHTS)

    def _plan(self, tensors: list[StoredTensor]) -> None:
        targets = _target_modules(self._base)
        names, pairs = TensorNames(), defaultdict[str, dict[str, StoredTensor]](dict)
        for tensor in tensors:
            if names.why_unused(tensor.name):
                continue
            if matrix := _MATRIX.fullmatch(tensor.name.removeprefix(_PEFT_PREFIX)):
                pairs[matrix[1]][matrix[2]] = tensor
            else:
                self._check_other_tensor(tensor, targets.get("lm_head"))
        if not pairs:
            raise LaunchError(f"{self._file.path} has no LoRA matrices. Save the adapter again.")
        for stored, pair in pairs.items():
            if (module := targets.get(name := names.canonical(stored))) is None:
                if ".experts." in name:
                    raise LaunchError(f"It changes a routed expert, {stored}. {MERGE}")
                raise self._wrong_base_error(f"It changes {stored}, which the model lacks")
            self.modules[name] = self._plan_module(stored, pair, module)
        self._check_base(targets)

    def _plan_module(
        self, stored: str, pair: dict[str, StoredTensor], module: Module
    ) -> AdaptedModule:
        if missing := {"A", "B"} - pair.keys():
            raise LaunchError(f"{self._file.path} lacks lora_{missing.pop()} for {stored}.")
        a, b, rank = pair["A"], pair["B"], self._config.rank(stored)
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            raise LaunchError(f"{stored} is stored as {a.dtype} and {b.dtype}, not as floats.")
        if 0 in a.shape + b.shape:
            raise LaunchError(
                f"{stored} is empty, as in ZeRO-3 or FSDP shards that were never gathered. "
                "Gather the weights, and save the adapter again."
            )
        if rank > _RANK_LIMIT:
            raise LaunchError(f"{stored} has the rank {rank}, past {_RANK_LIMIT}. {MERGE}")
        if (shape := b.shape[:1] + a.shape[1:]) != module.shape:
            raise self._wrong_base_error(f"Its {stored} is {list(shape)}, not {list(module.shape)}")
        if a.shape[:1] + b.shape[1:] != (rank, rank):
            raise LaunchError(
                f"{_CONFIG} gives {stored} the rank {rank}, but its matrices are {list(a.shape)} "
                f"and {list(b.shape)}. The files are of different saves: copy the adapter again."
            )
        return AdaptedModule(a, b, rank, self._config.scale(stored))

    def _check_other_tensor(self, tensor: StoredTensor, head: Module | None) -> None:
        """Refuse a tensor that is not a LoRA matrix, except the frozen head that PEFT saves."""
        if head and tensor.name.endswith("lm_head.base_layer.weight") and tensor.dtype in FLOATS:
            if tensor.shape != head.shape:
                raise self._wrong_base_error(
                    f"Its head is {list(tensor.shape)}, not {list(head.shape)}"
                )
            self._head_copy = tensor
        elif "embed" in tensor.name:
            raise LaunchError(f"It changes the embedding ({tensor.name}). {MERGE}")
        else:
            raise LaunchError(f"It has {tensor.name}, which is not a LoRA matrix. {MERGE}")

    def _check_base(self, targets: dict[str, Module]) -> None:
        """Detect a wrong base model whose shapes fit: one with fewer layers, or another name."""
        kinds = self._kinds.intersection(self._config.targets_in_every_layer())
        last = [name for name, module in targets.items() if module.kind in kinds - {"lm_head"}][-1:]
        if last and last[0] not in self.modules:
            raise self._wrong_base_error(f"Its layers end before {last[0]}")
        check_base_name(self._config.base_model_name_or_path, self._base)

    def _wrong_base_error(self, symptom: str) -> LaunchError:
        named = self._config.base_model_name_or_path
        return LaunchError(
            f"{symptom}, so it is for another base model than {self._base.options.model_path}. "
            f"Serve it on {named or 'the model that it was trained on'}."
        )


def open_listed(
    base: Snapshot, paths: Iterable[tuple[str, str]], capacity: LoraCapacity | None = None
) -> tuple[list[AdapterFolder], LoraCapacity]:
    """Open the adapters, and size the adapter slots for them unless `capacity` is given."""
    options = base.options.lora
    assert options is not None
    kinds = tuple(dict.fromkeys(module.kind for module in _target_modules(base).values()))
    if unknown := [kind for kind in options.kinds if kind not in kinds]:
        raise LaunchError(
            f"--lora-target-modules names {unknown[0]}, but the model has only {', '.join(kinds)}."
        )
    folders = [AdapterFolder(name, path, base) for name, path in paths]
    max_rank = options.max_rank or max([_DEFAULT_MAX_RANK, *(folder.rank for folder in folders)])
    capacity = capacity or LoraCapacity(options.slots, max_rank, options.kinds or kinds)
    for folder in folders:
        folder.check_fits(capacity)
    return folders, capacity


def _target_modules(base: Snapshot) -> dict[str, Module]:
    groups = find_targets(ModelSpec(base.config)).values()
    return {module.name: module for group in groups for module in group}

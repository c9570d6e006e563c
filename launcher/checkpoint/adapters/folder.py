"""Finds an adapter and checks it against the base model, and sizes the adapter slots."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod

from launcher.checkpoint.adapters.base_name import check_base_name
from launcher.checkpoint.adapters.config import read_adapter_config
from launcher.checkpoint.adapters.contents import AdapterContents, target_modules
from launcher.checkpoint.adapters.copies import Comparison, compare_copy
from launcher.checkpoint.checkpoint import as_launch_error
from launcher.checkpoint.formats.safetensors import read_header
from launcher.checkpoint.plan import AdapterPlan, LoraCapacity, RemoteFile, StoredTensor
from launcher.checkpoint.snapshot import Snapshot
from launcher.checkpoint.sources.locate import open_repository
from launcher.host import format_bytes
from launcher.tasks.progress import Progress
from server.core.buffer import ITEMSIZE
from server.errors import LaunchError
from server.layers.lora.targets import EMBEDDING, EXPERTS, HEAD, ON_REQUEST

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DEFAULT_MAX_RANK = 16
_DEFAULT_SLOTS, _FEWEST_DEFAULT_SLOTS = 8, 2
_MLP = ("gate_proj", "up_proj", "down_proj")  # PEFT applies these names to routed experts too
_NEEDS_ROOM = {"different": "differs from", "incomparable": "cannot be compared with"}


class AdapterFolder:
    """An adapter that fits its base model. Creating one blocks, and reads no weight.

    `fit` must be called before `fetch`.
    """

    def __init__(self, name: str, path: str, base: Snapshot, *, refresh: bool = False) -> None:
        """With `refresh`, ask the hub or the store for its current version, as an update does."""
        self.name, self._base = name, base
        self._comparisons: dict[StoredTensor, Comparison] = {}
        self._replaceable: tuple[str, ...] = ()  # the whole matrices that the adapter slots hold
        with self._naming_errors():
            self._open(path, refresh)
            tensors = read_header(self._file, partial(self._repository.head, _WEIGHTS))
            self.contents = AdapterContents(tensors, self._config, base)
            check_base_name(self._config.base_model_name_or_path, base)

    def describe(self) -> str:
        contents = self.contents
        kinds = ", ".join(sorted(contents.kinds))
        parts = [f"rank {contents.rank} on {kinds}"] if contents.rank else []
        parts += [f"its own {module}" for module in sorted(self.replaced_modules())]
        return f"{self.name}: {', and '.join(parts)} ({format_bytes(self._file.size)})"

    def replaced_modules(self) -> set[str]:
        """Return the whole matrices that need room. This may read the base's to compare them."""
        with self._naming_errors():
            copies = (name for name in self.contents.copies if self._compare(name) in _NEEDS_ROOM)
            return {*self.contents.saved, *copies}

    def fit(self, capacity: LoraCapacity) -> None:
        """Refuse adapter slots that cannot hold this adapter, or else plan for them."""
        contents, self._replaceable = self.contents, capacity.saved
        if contents.rank > capacity.max_rank:
            raise LaunchError(
                f"The adapter {self.name} has the rank {contents.rank}, and the slots hold "
                f"{capacity.max_rank}. Start the server with --max-lora-rank {contents.rank}."
            )
        if others := sorted(contents.kinds - {*capacity.kinds}):
            raise LaunchError(
                f"The adapter {self.name} changes {', '.join(others)}, which --lora-target-modules "
                f"leaves out. Start the server with --lora-target-modules "
                f"{' '.join(['all', *(kind for kind in ON_REQUEST if kind in contents.kinds)])}."
            )
        if others := sorted(contents.saved.keys() - capacity.saved):
            raise LaunchError(
                f"The adapter {self.name} has its own {' and '.join(others)}, and the slots have "
                f"no room for that. {_how_to_make_room(contents.saved)}"
            )

    def fetch(self, progress: Progress) -> AdapterPlan:
        """Download the weights if they are remote, and return the plan for the ranks."""
        with as_launch_error():
            # Stat it again even if nothing is downloaded: it may have been cached meanwhile.
            if self._repository.is_remote:
                self._repository.fetch([_WEIGHTS], progress)
                self._file = self._repository.stat(_WEIGHTS)
        with self._naming_errors():
            saved = self.contents.saved | self._copies_to_apply(progress)
            changes_vision = not all(map(self._is_zero_lora, self.contents.vision))
        self._repository.make_current(replace=True)
        return AdapterPlan(self.name, self._file, self.contents.modules, saved, changes_vision)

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

    def _copies_to_apply(self, progress: Progress) -> dict[str, StoredTensor]:
        """Apply the copies if there is room, as PEFT does. Otherwise they must be the base's."""
        copies = self.contents.copies
        applied = {name: copy for name, copy in copies.items() if name in self._replaceable}
        for name in sorted(copies.keys() - applied.keys()):
            if problem := _NEEDS_ROOM.get(self._compare(name, progress)):
                raise LaunchError(
                    f"Its {copies[name].name} {problem} the served model's, and the slots have no "
                    f"room for it. {_how_to_make_room([*self.contents.saved, *copies])} Or, if it "
                    "was not trained, save the adapter with save_embedding_layers=False."
                )
            # A tied matrix is applied in both of its places, or in neither.
            applied = {other: copy for other, copy in applied.items() if copy != copies[name]}
        return applied

    def _compare(self, module: str, progress: Progress | None = None) -> Comparison:
        copy, served = self.contents.copies[module], self._base.weights.checkpoints[0]
        if copy not in self._comparisons or (progress and self._comparisons[copy] == "unchecked"):
            is_remote = isinstance(self._file, RemoteFile)
            self._comparisons[copy] = compare_copy(
                module, copy, self._read, served, progress, is_remote=is_remote
            )
        return self._comparisons[copy]

    def _is_zero_lora(self, tensor: StoredTensor) -> bool:
        """Return True for a LoRA B that is still zero, as after training without images."""
        if ".lora_" not in tensor.name:
            return False
        size = prod(tensor.shape) * ITEMSIZE[tensor.dtype]
        return self._read(tensor.offset, tensor.offset + size) == bytes(size)

    def _read(self, start: int, stop: int) -> bytes | None:
        if isinstance(self._file, RemoteFile):
            return self._repository.peek(_WEIGHTS, start, stop)
        with open(self._file.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)


def open_listed(
    base: Snapshot, paths: Iterable[tuple[str, str]], capacity: LoraCapacity | None = None
) -> tuple[list[AdapterFolder], LoraCapacity]:
    """Open the adapters, and size the adapter slots for them unless `capacity` is given."""
    folders = [AdapterFolder(name, path, base) for name, path in paths]
    capacity = capacity or _size_slots(base, folders)
    for folder in folders:
        folder.fit(capacity)
    return folders, capacity


def _size_slots(base: Snapshot, folders: list[AdapterFolder]) -> LoraCapacity:
    """Reserve what is large only if a flag names it, or if a listed adapter needs it."""
    options = base.options.lora
    assert options is not None
    present = tuple(dict.fromkeys(module.kind for module in target_modules(base).values()))
    needed = {kind for folder in folders for kind in folder.contents.kinds}
    kinds = _choose_kinds(options.kinds or ("all",), present, needed)
    replaceable = [name for name in (EMBEDDING, HEAD) if name in present]
    if unknown := [name for name in options.saved if name not in replaceable]:
        raise LaunchError(
            f"--lora-modules-to-save names {unknown[0]}, but an adapter of this model can replace "
            f"only {' and '.join(replaceable)}."
        )
    saved = set(options.saved).union(*(folder.replaced_modules() for folder in folders))
    slots = _DEFAULT_SLOTS
    if saved or EXPERTS in kinds:  # Each slot then takes gigabytes.
        slots = min(max(len(folders), _FEWEST_DEFAULT_SLOTS), _DEFAULT_SLOTS)
    max_rank = max([_DEFAULT_MAX_RANK, *(folder.contents.rank for folder in folders)])
    return LoraCapacity(
        options.slots or slots, options.max_rank or max_rank, kinds, tuple(sorted(saved))
    )


def _choose_kinds(
    named: tuple[str, ...], present: tuple[str, ...], needed: set[str]
) -> tuple[str, ...]:
    chosen = set()
    for kind in named:
        if kind == "all":
            chosen |= needed | set(present).difference(ON_REQUEST)
        elif kind in _MLP and EXPERTS in present and (EXPERTS in needed or kind not in present):
            chosen |= {kind, EXPERTS}
        elif kind in present:
            chosen.add(kind)
        else:
            known = ", ".join(sorted(present, key=ON_REQUEST.__contains__))
            raise LaunchError(
                f"--lora-target-modules names {kind}, but the model has only {known}."
            )
    return tuple(kind for kind in present if kind in chosen)


def _how_to_make_room(modules: Iterable[str]) -> str:
    return f"Start the server with --lora-modules-to-save {' '.join(sorted(modules))}."

"""One model's weight files and their load plan. A `WeightSet` holds one or two of these."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.checkpoint.configs.config import StoredConfig, without_vision
from launcher.checkpoint.formats.names import TOWER, TensorNames
from launcher.checkpoint.formats.safetensors import read_header
from launcher.checkpoint.formats.selection import Selection
from launcher.checkpoint.group_indices import detect_act_order
from launcher.checkpoint.inventory import Inventory
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import (
    Format,
    LoadPlan,
    LocalFile,
    RemoteFile,
    StoredTensor,
    WeightFile,
)
from launcher.checkpoint.planner import make_dummy_plan, make_plan
from launcher.checkpoint.sources.folder import Repository, stat_file
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.tasks.progress import Progress
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.checkpoint.tower import TowerCheckpoint

_TOWER_CHECKPOINT = "launcher.checkpoint.tower:TowerCheckpoint"


class Checkpoint:
    """Weight files that are planned from their headers. Creating one blocks, and reads no weight.

    Invariants:
    - `files` has one entry for each of `selection.names`, in the same order.
    - A `LocalFile` keeps the size and time that it was first seen with, so a later write shows.
    - `plan` is None only for a `PickledCheckpoint` whose tensors no rank has listed yet.
    - Once there is a plan, it has a vision config and a tower's plan if and only if `tower` is set.
    """

    def __init__(
        self,
        options: CheckpointOptions,
        repository: Repository,
        selection: Selection,
        stored: StoredConfig,
    ) -> None:
        self.options, self.repository = options, repository
        self.selection, self.stored = selection, stored
        self.files = self._stat_files()
        self.converted_files: dict[LocalFile, str] = {}  # npcache's files, with their SHA-256
        self.skipped_tensors: Counter[str] = Counter()  # by reason
        self.planned_tensors: list[list[StoredTensor]] = []  # of each file, until the plan is final
        self.tower: TowerCheckpoint | None = None
        self.tower_error = stored.tower_error  # why the model's vision tower cannot be served
        self._tensor_names = TensorNames(selection.format == "mistral", options.draft_model_idx)
        self.headers = self._read_headers()
        self.plan = self._plan_from_headers()
        if self.can_stream:
            self._skip_unused_bytes()
        if self.plan:  # last, so that it reads from the cache if it can
            self._finish_plan(self.plan)

    @property
    def format(self) -> Format:
        return self.plan.format if self.plan else self.selection.format

    @property
    def missing_bytes(self) -> int:
        return sum(file.size for file in self.files if isinstance(file, RemoteFile))

    @property
    def local_files(self) -> list[LocalFile]:
        files = (*self.files, *self.converted_files)
        return [file for file in files if isinstance(file, LocalFile)]

    @property
    def can_stream(self) -> bool:
        """Whether the ranks can read the files during the download."""
        return (
            self.repository.is_remote
            and self.selection.format in ("safetensors", "mistral")  # the others need whole files
            and not self.options.verify_checksums
        )

    def describe(self, tensors: list[list[StoredTensor]], progress: Progress) -> None:
        """Make the plan of a `PickledCheckpoint`. Other formats are planned from their headers."""

    def download(self, progress: Progress) -> None:
        """Download the remote files whole, and check that they have the planned headers."""
        if not self.missing_bytes:
            return
        planned = self.files
        with as_launch_error():
            self.repository.fetch(self.selection.names, progress)
            self.locate_files()
            headers = self._read_headers()
        for index, file in enumerate(self.files):
            if file.size != planned[index].size or headers[index] != self.headers[index]:
                raise LaunchError(
                    f"{file.path} is not the file that the hub described a moment ago. "
                    f"Delete it and {os.path.realpath(file.path)}, and start again."
                )

    def peek(self, file: WeightFile, start: int, stop: int) -> bytes | None:
        """Read a few bytes of a planned file. Return None if that would download all of it."""
        if isinstance(file, RemoteFile):
            name = file.path.removeprefix(f"{self.repository.folder}/")
            return self.repository.peek(name, start, stop)
        with open(file.path, "rb", buffering=0) as opened:
            return os.pread(opened.fileno(), stop - start, start)

    def release(self) -> None:
        if self.repository.has_files_in_memory:
            self.repository.release()
            self.locate_files()

    def check_unchanged(self) -> None:
        """Raise if a weight file differs from the one that was planned."""
        self.locate_files()
        # The next load downloads the uncached files again, so the store must still have them.
        named = zip(self.selection.names, self.files, strict=True)
        remote = [name for name, file in named if isinstance(file, RemoteFile)]
        self.repository.check_unchanged(remote)
        for file in self.local_files:
            try:
                if stat_file(file.path) == file:
                    continue
                change = "has changed"
            except OSError as error:
                change = f"has vanished ({error.strerror})"
            raise LaunchError(
                f"{file.path} {change} since its header was read. Write new weights to a new "
                "folder, and load them only once they are complete."
            )

    def locate_files(self) -> None:
        """Update `files` and the plan after remote files have entered or left a cache or memory."""
        if not self.repository.is_remote:
            return
        with as_launch_error():
            found = self._stat_files()
            self.files = tuple(
                old if isinstance(old, LocalFile) and isinstance(new, LocalFile) else new
                for old, new in zip(self.files, found, strict=True)
            )
        if self.plan and not self.converted_files:
            self.plan = replace(self.plan, files=self.files)

    def _finish_plan(self, plan: LoadPlan) -> None:
        plan = detect_act_order(plan, self.peek)
        self.plan = self._add_tower(plan) if plan.config.vision else plan
        self.planned_tensors = []

    def _add_tower(self, plan: LoadPlan) -> LoadPlan:
        """Plan the vision tower. If it is faulty, note why, and plan a model for text alone."""
        try:
            self.tower = tower = resolve_name(_TOWER_CHECKPOINT)(self, plan)
        except LaunchError as error:
            self.tower_error = str(error)
            return replace(plan, config=without_vision(plan.config))
        del self.skipped_tensors[TOWER]
        return replace(plan, tower=tower.plan)

    def _stat_files(self) -> tuple[WeightFile, ...]:
        stat, names = self.repository.stat, self.selection.names
        if self.repository.is_remote and len(names) > 1:  # checking a cached file takes reads
            return tuple(map_threads(stat, names, IO_THREADS, Progress()))
        return tuple(map(stat, names))

    def _read_headers(self) -> list[list[StoredTensor]]:
        if len(self.files) == 1:
            return [self._read_header(0)]
        # On the hub and on network storage, each header costs a round trip.
        return map_threads(self._read_header, range(len(self.files)), IO_THREADS, Progress())

    def _read_header(self, index: int) -> list[StoredTensor]:
        head = partial(self.repository.head, self.selection.names[index])
        return read_header(self.files[index], head)

    def _plan_from_headers(self) -> LoadPlan | None:
        if self.selection.format == "dummy":
            return make_dummy_plan(self.stored, self.options)
        return self._make_plan(self.selection.format, self.files, self._apply_index(self.headers))

    def _make_plan(
        self, format: Format, files: Sequence[WeightFile], tensors: list[list[StoredTensor]]
    ) -> LoadPlan:
        inventory = Inventory(self.stored, self._tensor_names, files, tensors)
        self.skipped_tensors, self.planned_tensors = inventory.skipped, tensors
        return make_plan(self.options, format, files, inventory)

    def _apply_index(self, tensors: list[list[StoredTensor]]) -> list[list[StoredTensor]]:
        """Keep only the tensors that the shard index lists, each from the file that it names."""
        if not (weight_map := self.selection.weight_map):
            return tensors
        kept = [
            [tensor for tensor in header if weight_map.get(tensor.name) == file_name]
            for file_name, header in zip(self.selection.names, tensors, strict=True)
        ]
        found = {tensor.name for header in kept for tensor in header}
        for tensor_name, file_name in weight_map.items():
            if tensor_name not in found and not self._tensor_names.why_unused(tensor_name):
                raise LaunchError(
                    f"{self.repository.folder / file_name} lacks {tensor_name}, which the index "
                    "places there. The files come from different saves. Download or copy the "
                    "model again."
                )
        return kept

    def _skip_unused_bytes(self) -> None:
        """Limit downloads to each file's header and the tensors that the plan reads."""
        assert self.plan
        spans = [
            [(0, header[0].offset if header else file.size)]
            for file, header in zip(self.files, self.headers, strict=True)
        ]
        for index, span in self.plan.used_spans():
            spans[index].append(span)
        self.repository.limit_downloads(dict(zip(self.selection.names, spans, strict=True)))
        self.locate_files()  # the cache may hold exactly those bytes


@contextmanager
def as_launch_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"{error.filename or 'The checkpoint'} cannot be read: {error.strerror or error}. "
            "Check the storage, and that this user may read it."
        ) from error

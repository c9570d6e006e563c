"""The part of a checkpoint that holds its vision tower. Imported only for a model that has one."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.formats.names import TensorNames, is_in_tower
from launcher.checkpoint.formats.selection import tower_files
from launcher.checkpoint.inventory import Inventory
from launcher.checkpoint.plan import Format, LoadPlan, StoredTensor, WeightFile
from launcher.checkpoint.planner import dummy_parameter
from launcher.checkpoint.sources.checksums import verify_checksums
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.small_files import PREPROCESSOR_FILE_NAMES
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.files import read_json
from server.layers.parameters import Parameter
from server.layers.quantization.registry import quant_method
from server.models.vision import vision_parameters


class TowerCheckpoint(Checkpoint):
    """Plans the tower from the headers that the decoder's checkpoint has read.

    It has a plan and downloads of its own. The decoder's are therefore the same with and without a
    tower, and so are the decoder's entries in a bucket's cache. Its files are those that hold any
    of its tensors, and most of them are the decoder's files too.
    """

    def __init__(self, decoder: Checkpoint, plan: LoadPlan) -> None:
        """`plan` is the decoder's. Raise `LaunchError` if the tower cannot be served."""
        self._decoder_plan, self._described = plan, decoder.planned_tensors
        self._decoder_files = dict(zip(decoder.selection.names, decoder.files, strict=True))
        self._decoder_headers = dict(zip(decoder.selection.names, decoder.headers, strict=True))
        repository, selection = decoder.repository, decoder.selection
        if not self._is_pickled:
            selection = replace(selection, names=_find_files(decoder))
        if decoder.can_stream:
            repository = repository.fork()
        with as_launch_error():
            self.preprocessor = _read_preprocessor(repository)
            super().__init__(decoder.options, repository, selection, decoder.stored)
        self.converted_files = decoder.converted_files

    @property
    def own_files(self) -> dict[str, WeightFile]:
        """The files that hold none of the decoder's tensors, by name."""
        named = zip(self.selection.names, self.files, strict=True)
        return {name: file for name, file in named if name not in self._decoder_files}

    def fetch(self, progress: Progress, *, verify_checksums: bool) -> None:
        """Download what the decoder's download has left, and check it if asked to."""
        self.locate_files()
        self.download(progress)
        if verify_checksums and self.own_files:
            self.verify_checksums(progress)

    def verify_checksums(self, progress: Progress) -> None:
        """Check the files that the decoder's load has not checked."""
        with as_launch_error():
            verify_checksums(self.repository, self.own_files, {}, progress)

    @property
    def _is_pickled(self) -> bool:
        return self._decoder_plan.format in ("pt", "npcache")

    def _add_tower(self, plan: LoadPlan) -> LoadPlan:
        """Add nothing, since this plan is the tower's own."""
        return plan

    def _stat_files(self) -> tuple[WeightFile, ...]:
        if self.repository.is_remote:
            return super()._stat_files()
        # Both plans must describe one version of a shared file, even if it has just been written.
        shared, names = self._decoder_files, self.selection.names
        return tuple(shared.get(name) or self.repository.stat(name) for name in names)

    def _read_header(self, index: int) -> list[StoredTensor]:
        header = self._decoder_headers.get(self.selection.names[index])
        return super()._read_header(index) if header is None else header

    def _plan_from_headers(self) -> LoadPlan:
        plan = self._decoder_plan
        if plan.format == "dummy":
            specs = vision_parameters(plan.config)
            return self._plan_of([dummy_parameter(spec, plan.dtype) for spec in specs], ())
        if self._is_pickled:
            return self._make_plan(plan.format, plan.files, self._described)
        tensors = [self._listed(index) for index in range(len(self.files))]
        return self._make_plan(plan.format, self.files, tensors)

    def _listed(self, index: int) -> list[StoredTensor]:
        """Return a file's tensors, without those that the shard index places in another file."""
        name, weight_map = self.selection.names[index], self.selection.weight_map
        return [t for t in self.headers[index] if not weight_map or weight_map.get(t.name) == name]

    def _make_plan(
        self, format: Format, files: Sequence[WeightFile], tensors: list[list[StoredTensor]]
    ) -> LoadPlan:
        tensors = [[tensor for tensor in file if is_in_tower(tensor.name)] for file in tensors]
        if format == "npcache" and not any(tensors):
            raise LaunchError(
                f"The conversion in {self.options.cache_dir / 'npcache'} has no vision tower. If "
                "the checkpoint has one, delete the conversion, so that it is made again."
            )
        inventory = Inventory(self.stored, TensorNames(tower=True), files, tensors)
        method, dtype = quant_method(self.stored.quantization), self._decoder_plan.dtype
        parameters = [
            parameter
            for spec in vision_parameters(self._decoder_plan.config)
            for parameter in method.plan(spec, inventory, spec.dtype or dtype)
        ]
        inventory.check_all_taken()
        return self._plan_of(parameters, files)

    def _plan_of(self, parameters: list[Parameter], files: Sequence[WeightFile]) -> LoadPlan:
        plan = self._decoder_plan
        return replace(
            plan,
            quantization=self.stored.quantization,
            files=tuple(files),
            ranks=(tuple(parameters),) * len(plan.ranks),
            draft=None,
        )


def _find_files(decoder: Checkpoint) -> tuple[str, ...]:
    repository, selection = decoder.repository, decoder.selection
    if not selection.weight_map:
        named = zip(selection.names, decoder.headers, strict=True)
        return tuple(name for name, header in named if any(is_in_tower(t.name) for t in header))
    names = tower_files(selection.weight_map)
    for name in names:
        if not repository.has(name):
            raise LaunchError(
                f"{repository.folder / name} is missing, though the index lists it. Copy the model "
                "again, or fetch it with --download-only."
            )
    return tuple(names)


def _read_preprocessor(repository: Repository) -> dict[str, Any]:
    """Read the image processor's keys. As in transformers, those of the whole processor win."""
    if gaps := [name for name in PREPROCESSOR_FILE_NAMES if name in repository.gaps]:
        raise LaunchError(
            f"{repository.folder} lacks the model's {gaps[0]}, and the hub cannot be asked. "
            "Run --download-only where the hub can be reached."
        )
    processor, preprocessor = (
        read_json(repository.folder / name) if repository.has(name) else {}
        for name in PREPROCESSOR_FILE_NAMES
    )
    nested = processor.get("image_processor")
    return nested if isinstance(nested, dict) else preprocessor

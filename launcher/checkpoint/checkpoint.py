"""A resolved checkpoint, and the steps that take it from planned to ready to read."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.formats.names import TensorNames
from launcher.checkpoint.formats.safetensors import read_header
from launcher.checkpoint.formats.selection import Selection
from launcher.checkpoint.inventory import Inventory
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import Format, LoadPlan, StoredTensor, WeightFile
from launcher.checkpoint.planner import make_dummy_plan, make_plan
from launcher.checkpoint.sources.folder import Repository, stat_file
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import Progress
from server.core.config import ModelConfig
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.checkpoint.feed.feed import Feed
    from launcher.checkpoint.sources.remote import RemoteRepository
    from server.frontend.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

IO_THREADS = 8


class Checkpoint:
    def __init__(
        self,
        options: CheckpointOptions,
        repository: Repository,
        selection: Selection,
        stored: StoredConfig,
        tokenizer_folder: Path,
    ) -> None:
        self.options, self._repository = options, repository
        self._remote = cast("RemoteRepository", repository) if repository.is_remote else None
        self._names = TensorNames(selection.format == "mistral", options.draft_model_idx)
        self._converted_sha256: dict[WeightFile, str] = {}
        self.selection, self.stored = selection, stored
        self.folder, self.commit = repository.folder, repository.commit
        self.tokenizer_folder = tokenizer_folder
        self._files = tuple(map(repository.stat, selection.names))
        self._plan: LoadPlan | None = None
        self.draft: Checkpoint | None = None  # a draft model's, which each step here takes along
        self._joined: tuple[tuple[LoadPlan, LoadPlan], LoadPlan] | None = None
        self.skipped_tensors: Counter[str] = Counter()  # counts by reason

        self._headers = self._read_headers()
        if selection.format == "dummy":
            self._plan = make_dummy_plan(stored, options)
        elif selection.format == "npcache":
            self._plan_from_npcache()
        elif selection.format != "pt":
            self._plan = self._make_plan(
                selection.format, self._files, self._indexed(self._headers)
            )
            if self.can_stream:
                self._want_only_planned_bytes()

    @property
    def files(self) -> tuple[WeightFile, ...]:
        return self._files + (self.draft.files if self.draft else ())

    @property
    def plan(self) -> LoadPlan | None:
        """None until any pickles are described."""
        if self.draft is None or self._plan is None or self.draft.plan is None:
            return None if self.draft else self._plan
        parts = self._plan, self.draft.plan
        if self._joined is None or self._joined[0] != parts:
            from launcher.checkpoint.draft import joined

            self._joined = parts, joined(*parts)
        return self._joined[1]

    @property
    def undescribed(self) -> tuple[WeightFile, ...]:
        """The pickles that `describe` has yet to hear about."""
        return (() if self._plan else self._files) + (self.draft.undescribed if self.draft else ())

    @property
    def config(self) -> ModelConfig:
        """Its `tied_head` is final only once there is a plan."""
        return self._plan.config if self._plan else self.stored.model

    @property
    def format(self) -> Format:
        return self._plan.format if self._plan else self.selection.format

    @property
    def missing_bytes(self) -> int:
        return self._own_missing_bytes + (self.draft.missing_bytes if self.draft else 0)

    @property
    def _own_missing_bytes(self) -> int:
        # Some images date every file to the epoch, so a time of 0 alone does not mean missing.
        return sum(f.size for f in self._files if self._remote and not f.mtime_ns)

    @property
    def can_stream(self) -> bool:
        """Whether the ranks can read its files while those arrive."""
        needs_whole_files = self.options.verify_checksums or self.format == "fastsafetensors"
        is_planned_from_headers = self.selection.format in ("safetensors", "mistral")
        if self.draft and (self.draft.undescribed or not self._own_missing_bytes):
            return False
        return bool(self._remote) and is_planned_from_headers and not needs_whole_files

    def stream(
        self, progress: Progress, on_open: Callable[["Feed"], None], *, readers: int, window: int
    ) -> None:
        """Afterwards the files that no cache has taken are still missing. A draft comes first."""
        from launcher.checkpoint.feed.chunks import used_spans

        assert self._remote and self._plan
        if self.draft:
            self.draft.download(progress)
        names, used = self.selection.names, used_spans(self._plan)

        def opened(feed: "Feed") -> None:
            self._find_files()  # another launcher may have fetched some
            on_open(feed)

        self._remote.stream(names, used, progress, opened, readers=readers, window=window)
        self._find_files()

    def let_go(self) -> None:
        """Frees any files that are held in memory. Another load fetches them again."""
        if self.draft:
            self.draft.let_go()
        if self._remote and self._remote.holds_files:
            self._remote.let_go()
            self._find_files()

    def download(self, progress: Progress) -> None:
        if self.draft:
            self.draft.download(progress)
        if not self._own_missing_bytes:
            return
        planned = self._files
        with as_launch_error():
            self._repository.fetch(self.selection.names, progress)
            self._find_files()
            landed = self._read_headers()
        for old, new, before, after in zip(
            planned, self._files, self._headers, landed, strict=True
        ):
            if (old.size, before) != (new.size, after):
                raise LaunchError(
                    f"{new.path} is not the file that the hub described a moment ago. "
                    f"Delete it and {os.path.realpath(new.path)}, and start again."
                )

    def peek(self, file: WeightFile, start: int, stop: int) -> bytes | None:
        """A few bytes of a file of the plan. None if the whole of it would have to be fetched."""
        if not self._remote or file.mtime_ns:
            with open(file.path, "rb", buffering=0) as opened:
                return os.pread(opened.fileno(), stop - start, start)
        name = file.path.removeprefix(f"{self.folder}/")
        return b"".join(self._remote.read(name, start, stop)) if self._remote.reads_ranges else None

    def make_current(self) -> None:
        """Have later starts use this commit. Call it last, so a failed refresh changes nothing."""
        # A dummy start fetched no weights, so it must not replace a commit that has them.
        has_weights = self.format != "dummy"
        self._repository.make_current(replace=has_weights, required=self.options.must_cache)
        if self.draft:
            self.draft.make_current()

    def load_tokenizer(self) -> "Tokenizer":
        from server.frontend.text.tokenizer import load_tokenizer

        return load_tokenizer(
            self.folder,
            self.tokenizer_folder,
            self.options.chat_template,
            required=self.format != "dummy",
            config_overrides=self.options.config_overrides,
            chat_options=self.options.chat,
        )

    def describe(self, tensors: list[list[StoredTensor]], progress: Progress | None = None) -> None:
        """Plan a pickled checkpoint from what `pickle.describe` found in each of `undescribed`."""
        own = 0 if self._plan else len(self._files)
        if self.draft and tensors[own:]:
            self.draft.describe(tensors[own:], progress)
        if not (tensors := tensors[:own]):
            return
        tensors = self._indexed(tensors)
        # Plan from the pickles first, so that a faulty checkpoint is refused before conversion.
        plan = self._make_plan("pt", self._files, tensors)
        if self.selection.format == "npcache" and self._remote and self._remote.holds_files:
            logger.warning("Reading the pickled files: npcache needs them in a --download-dir")
        elif self.selection.format == "npcache":
            from launcher.checkpoint.formats import npcache

            used = [[t for t in file if not self._names.why_unused(t.name)] for file in tensors]
            try:
                npcache.convert(self.options.cache_dir, self._files, used, progress or Progress())
            except OSError as error:
                cause = f"{self.options.cache_dir} cannot be written: {error.strerror or error}"
                if self.options.must_cache:
                    remedy = "Give --cache-dir a writable folder with room for the model."
                    raise LaunchError(f"Nothing was cached, since {cause}. {remedy}") from error
                logger.warning("Reading the pickled files, since %s", cause)
            if self._plan_from_npcache():
                return
        self._plan = plan

    def verify_checksums(self, progress: Progress) -> None:
        from launcher.checkpoint.sources import checksums

        with as_launch_error():
            records = checksums.read_records(self._repository, self.selection.names)
            expected = dict(zip(self._files, records, strict=True)) | self._converted_sha256
            urls = zip(
                self._files, (str(self.folder / n) for n in self.selection.names), strict=True
            )
            origins = {file: url for file, url in urls if "://" in url}
            checksums.verify(expected, progress, self._repository, origins)
        if self.draft:
            self.draft.verify_checksums(progress)

    def check_unchanged(self) -> None:
        """A remote file that no cache holds is asked after, since it is to be fetched again."""
        if self.draft:
            self.draft.check_unchanged()
        if self._remote:
            self._find_files()
            named = zip(self.selection.names, self._files, strict=True)
            self._remote.check_unchanged([name for name, file in named if not file.mtime_ns])
        for file in self._all_files():
            try:
                if stat_file(file.path) == file:
                    continue
                how = "has changed"
            except OSError as error:
                how = f"has vanished ({error.strerror})"
            raise LaunchError(
                f"{file.path} {how} since its header was read. Start again once the files are "
                "complete, and write new weights to a new folder."
            )

    def drop_cache(self) -> None:
        if self.draft:
            self.draft.drop_cache()
        for file in self._all_files():
            with suppress(OSError), open(file.path, "rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _all_files(self) -> tuple[WeightFile, ...]:
        """Those that are on this machine."""
        here = (file for file in self._files if file.mtime_ns or not self._remote)
        return (*here, *self._converted_sha256)

    def _find_files(self) -> None:
        """Notes which have come or gone. One that was here already must stay as it was."""
        with as_launch_error():
            found = zip(self._files, map(self._repository.stat, self.selection.names), strict=True)
            self._files = tuple(old if old.mtime_ns and new.mtime_ns else new for old, new in found)
        if self._plan and self._plan.format != "npcache":
            self._plan = replace(self._plan, files=self._files)

    def _want_only_planned_bytes(self) -> None:
        from launcher.checkpoint.feed.chunks import used_spans

        assert self._remote and self._plan
        names = self.selection.names
        spans = {
            name: [(0, tensors[0].offset if tensors else file.size)]  # its header
            for name, file, tensors in zip(names, self._files, self._headers, strict=True)
        }
        for index, span in used_spans(self._plan):
            spans[names[index]].append(span)
        self._remote.want_only(spans)
        self._find_files()

    def _read_headers(self) -> list[list[StoredTensor]]:
        def read(index: int) -> list[StoredTensor]:
            head = partial(self._repository.head, self.selection.names[index])
            if self.selection.format in ("pt", "npcache"):
                from launcher.checkpoint.formats.pickle import check_archive

                check_archive(self._files[index], head)
                return []
            return read_header(self._files[index], head)

        if len(self._files) == 1:
            return [read(0)]
        # On the hub and on network storage, each header is a round trip.
        return map_threads(read, range(len(self._files)), IO_THREADS, Progress())

    def _indexed(self, tensors: list[list[StoredTensor]]) -> list[list[StoredTensor]]:
        """With an index, only the tensors that it lists, each from the file that it names."""
        index, names = self.selection.weight_map, self.selection.names
        if not index:
            return tensors
        kept = [
            [tensor for tensor in described if index.get(tensor.name) == name]
            for name, described in zip(names, tensors, strict=True)
        ]
        found = {tensor.name for described in kept for tensor in described}
        for tensor, name in index.items():
            if tensor not in found and not self._names.why_unused(tensor):
                raise LaunchError(
                    f"{self.folder / name} lacks {tensor}, which the index places there. "
                    "The files are of different saves: download or copy the model again."
                )
        return kept

    def _plan_from_npcache(self) -> bool:
        from launcher.checkpoint.formats import npcache

        cached = npcache.load(self.options.cache_dir, self._files)
        if cached:
            files = [array.file for array in cached]
            self._plan = self._make_plan("npcache", files, [array.tensors for array in cached])
            self._converted_sha256 = {array.file: array.sha256 for array in cached}
        return bool(cached)

    def _make_plan(
        self, format: Format, files: Sequence[WeightFile], tensors: list[list[StoredTensor]]
    ) -> LoadPlan:
        inventory = Inventory(self.stored, self._names, files, tensors)
        self.skipped_tensors = inventory.skipped
        return make_plan(self.stored, self.options, format, files, inventory)


@contextmanager
def as_launch_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"{error.filename or 'The checkpoint'} cannot be read: {error.strerror or error}. "
            "Check the storage, and that this user may read it."
        ) from error

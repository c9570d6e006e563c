"""The base of the bucket and hub sources: reads files by range, into a cache or into memory."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from launcher import host
from launcher.checkpoint.plan import RemoteFile, WeightFile
from launcher.checkpoint.sources.folder import Repository, stat_file
from launcher.checkpoint.sources.remote_path import RemotePath
from launcher.checkpoint.streaming.downloader import RangeDownloader
from launcher.checkpoint.streaming.ranges import merge_spans
from launcher.checkpoint.streaming.staging import StagingFile
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.files import VOCABULARY_FILES
from server.layers.parameters import Span

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

logger = logging.getLogger(__name__)

_MAX_SMALL_FILE_BYTES = 256 << 20


class RemoteRepository(Repository, ABC):
    """The files of a remote store, as they were when it was listed.

    Invariants:
    - Every read returns bytes of the listed version, or raises.
    - A small file is read once and kept, so replacing the object cannot change a loaded model.
    """

    is_remote = True

    def __init__(self, label: str, cache_root: Path | None, *, must_cache: bool) -> None:
        self._label, self._cache_root, self._must_cache = label, cache_root, must_cache
        self._wanted_spans: dict[str, list[Span]] = {}
        self._small_files: dict[str, bytes] = {}
        self._in_memory: dict[str, StagingFile] = {}  # whole files that no cache could take

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Iterator["ReadableBuffer"]:
        """Yield exactly these bytes of a file, retrying after transient errors."""

    @abstractmethod
    def cached_path(self, name: str) -> Path | None: ...

    @abstractmethod
    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> StagingFile | None:
        """Create a staging file in the cache, and hold its lock until `stack` closes.

        Wait for any other process that is downloading the file. Return None if the file is cached
        by then, or if there is no cache. Raise `OSError` if the cache cannot take the file.
        """

    @property
    def folder(self) -> Path:
        # Storing this would make a reference cycle, and delay freeing the files in memory.
        return cast(Path, RemotePath(self, self._label))

    @property
    def supports_ranges(self) -> bool:
        return True

    @property
    def has_files_in_memory(self) -> bool:
        return bool(self._in_memory)

    def is_local(self, name: str) -> bool:
        return name in self._in_memory or self.cached_path(name) is not None

    def stat(self, name: str) -> WeightFile:
        if file := self._in_memory.get(name):
            return stat_file(file.path)
        if path := self.cached_path(name):
            return stat_file(str(path))
        return RemoteFile(str(self.folder / name), self.size(name))

    def sha256(self, name: str) -> str | None:
        return None

    def head(self, name: str, length: int) -> bytes:
        if self.is_local(name):
            with open(self.stat(name).path, "rb") as file:
                return file.read(length)
        return self._download_head(name, min(length, self.size(name)))

    def peek(self, name: str, start: int, stop: int) -> bytes | None:
        return b"".join(self.read(name, start, stop)) if self.supports_ranges else None

    def read_small_file(self, name: str) -> bytes:
        if name not in self._small_files:
            if (size := self.size(name)) > _MAX_SMALL_FILE_BYTES:
                raise LaunchError(
                    f"{self.folder / name} is {host.format_bytes(size)}, which is too large for a "
                    "config or tokenizer file. Upload the right one."
                )
            self._small_files[name] = self.head(name, size)
        return self._small_files[name]

    def preload_small_files(self, names: Sequence[str]) -> None:
        """Read small files in parallel, except the vocabulary: `resolve` does not need it."""
        names = [name for name in names if not any(name in form for form in VOCABULARY_FILES)]
        map_threads(self.read_small_file, names, IO_THREADS, Progress())

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._wanted_spans, forked._in_memory = {}, {}
        return forked

    def limit_downloads(self, spans: Mapping[str, Sequence[Span]]) -> None:
        self._wanted_spans = {name: merge_spans(spans[name]) for name in spans}

    def wanted_spans(self, name: str) -> list[Span]:
        return self._wanted_spans.get(name) or [(0, self.size(name))]

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        with self.open_download(names, progress) as downloader:
            staging = downloader.staging.items()
            uncached = {names[index]: file for index, file in staging if not file.is_cached}
            needed = sum(end - start for name in uncached for start, end in self.wanted_spans(name))
            if needed > host.available_memory() // 2:
                raise LaunchError(
                    f"{self.folder} must be fetched whole before it is read, and its "
                    f"{host.format_bytes(needed)} do not fit in half of the spare memory. "
                    "Give --download-dir a writable folder with room for it."
                )
            downloader.run(progress)
            self._in_memory |= uncached

    def release(self) -> None:
        self._in_memory = {}

    def discard(self, name: str) -> bool:
        if path := self.cached_path(name):
            with suppress(OSError):
                path.resolve().unlink()  # the hub cache's blob too, or it would be linked again
                path.unlink(missing_ok=True)
        return not self.is_local(name)

    def explain_cache_error(self, error: OSError) -> str:
        return (
            f"{self._label} cannot be saved in {self._cache_root or 'memory'}: "
            f"{error.strerror or error}. Give --download-dir a writable folder with room for it."
        )

    @contextmanager
    def open_download(
        self,
        names: Sequence[str],
        progress: Progress,
        used: Sequence[tuple[int, Span]] = (),
        *,
        readers: int = 0,
        window: int = 0,
    ) -> Iterator[RangeDownloader]:
        """Yield a downloader for the files that are not local, holding their cache locks."""
        try:
            with ExitStack() as stack:
                staging = self._stage(names, progress, stack)
                yield RangeDownloader(self, names, staging, used, readers=readers, window=window)
        except OSError as error:
            raise LaunchError(self.explain_cache_error(error)) from error

    def _stage(
        self, names: Sequence[str], progress: Progress, stack: ExitStack
    ) -> dict[int, StagingFile]:
        staging: dict[int, StagingFile] = {}
        locked: set[str] = set()
        warning = None
        # Every launcher takes the locks in the same order, so they cannot deadlock.
        for name, index in sorted((name, index) for index, name in enumerate(names)):
            file, lock = None, self.sha256(name) or name  # identical hub files share one lock
            try:
                if lock not in locked and not self.is_local(name):
                    file = self.reserve(name, progress, stack)
            except OSError as error:
                if self._must_cache:
                    raise
                warning = self.explain_cache_error(error)
            locked.add(lock)
            if file or not self.is_local(name):
                staging[index] = file or StagingFile(self.size(name))
        if warning:
            logger.warning("The next start will fetch again. %s", warning)
        return staging

    def _download_head(self, name: str, length: int) -> bytes:
        return b"".join(self.read(name, 0, length)) if length else b""

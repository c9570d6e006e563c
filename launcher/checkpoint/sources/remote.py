"""What a bucket and the hub share: files that are read by ranges, into a cache or into memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from launcher import host
from launcher.checkpoint.feed.chunks import merged
from launcher.checkpoint.feed.feed import Feed
from launcher.checkpoint.feed.spool import Spool
from launcher.checkpoint.plan import WeightFile
from launcher.checkpoint.sources.folder import Repository, stat_file
from launcher.checkpoint.sources.remote_path import RemotePath
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.files import VOCABULARY_FILES
from server.layers.parameters import Span

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

logger = logging.getLogger(__name__)

_SMALL_FILE_BYTES = 256 << 20
_THREADS = 8


class RemoteRepository(Repository, ABC):
    is_remote = True

    def __init__(self, label: str, *, must_cache: bool) -> None:
        self._label, self._must_cache = label, must_cache
        self._spans: dict[str, list[Span]] = {}
        self._small_files: dict[str, bytes] = {}
        self._in_memory: dict[str, Spool] = {}  # whole files that no cache has room for

    @property
    def folder(self) -> Path:
        """Made anew each time: a cycle would keep files in memory until the collector runs."""
        return cast(Path, RemotePath(self, self._label))

    @property
    def reads_ranges(self) -> bool:
        return True

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Iterator["ReadableBuffer"]:
        """Exactly those bytes of the version that was listed, with retries."""

    @abstractmethod
    def cached_path(self, name: str) -> Path | None:
        """Where the cache has the file, if it does."""

    @abstractmethod
    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> Spool | None:
        """A place in the cache, which is ours until `stack` is closed.

        It waits for another process's download of the file. None if the file is there by then, or
        if there is no cache. Raises `OSError` if the cache cannot take it.
        """

    @abstractmethod
    def why_unsaved(self, error: OSError) -> str: ...

    @abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """The full names of the files in a subfolder."""

    def want_only(self, spans: Mapping[str, Sequence[Span]]) -> None:
        """From here on, a file that has those bytes counts as whole."""
        self._spans = {name: merged(each) for name, each in spans.items()}

    def spans(self, name: str) -> list[Span]:
        """The bytes of the file that are to be fetched."""
        return self._spans.get(name) or [(0, self.size(name))]

    def sha256(self, name: str) -> str | None:
        return None

    def is_here(self, name: str) -> bool:
        return name in self._in_memory or self.cached_path(name) is not None

    def stat(self, name: str) -> WeightFile:
        if spool := self._in_memory.get(name):
            return stat_file(spool.path)
        if path := self.cached_path(name):
            return stat_file(str(path))
        return WeightFile(str(self.folder / name), self.size(name))

    def head(self, name: str, length: int) -> bytes:
        if self.is_here(name):
            with open(self.stat(name).path, "rb") as file:
                return file.read(length)
        return self.first_bytes(name, min(length, self.size(name)))

    def first_bytes(self, name: str, length: int) -> bytes:
        return b"".join(self.read(name, 0, length)) if length else b""

    def small_file(self, name: str) -> bytes:
        """It stays in memory, so that a model keeps its tokenizer if the object is replaced."""
        if name not in self._small_files:
            if (size := self.size(name)) > _SMALL_FILE_BYTES:
                raise LaunchError(
                    f"{self.folder / name} has {host.format_bytes(size)}, too much for such a "
                    "file. Upload the right one."
                )
            self._small_files[name] = self.head(name, size)
        return self._small_files[name]

    def read_ahead(self, names: Sequence[str]) -> None:
        """All at once. A vocabulary is large, and is left to the tokenizer's phase."""
        names = [name for name in names if not any(name in each for each in VOCABULARY_FILES)]
        map_threads(self.small_file, names, _THREADS, Progress())

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        with self._spools(names, progress) as spools:
            held = {names[file]: spool for file, spool in spools.items() if not spool.is_cached}
            needed = sum(stop - start for name in held for start, stop in self.spans(name))
            if needed > host.available_memory() // 2:
                raise LaunchError(
                    f"{self.folder} must be fetched whole before it is read, and its "
                    f"{host.format_bytes(needed)} do not fit in half of the spare memory. "
                    "Give --download-dir a writable folder with room for it."
                )
            Feed(self, names, spools).run(progress)
            self._in_memory |= held

    def stream(
        self,
        names: Sequence[str],
        used: Sequence[tuple[int, Span]],
        progress: Progress,
        on_open: Callable[[Feed], None],
        *,
        readers: int,
        window: int,
    ) -> None:
        """Like `fetch`, but the bytes may be read as they land, and only a cache keeps them."""
        with self._spools(names, progress) as spools:
            on_open(feed := Feed(self, names, spools, used, readers=readers, window=window))
            feed.run(progress)

    def check_unchanged(self, names: Sequence[str]) -> None:
        """For files that are to be fetched again. Those of a hub's commit cannot change."""

    @property
    def holds_files(self) -> bool:
        """Whether `fetch` has left any in memory."""
        return bool(self._in_memory)

    def let_go(self) -> None:
        self._in_memory = {}

    @contextmanager
    def _spools(self, names: Sequence[str], progress: Progress) -> Iterator[dict[int, Spool]]:
        spools: dict[int, Spool] = {}
        keys: set[str] = set()
        unsaved: OSError | None = None
        try:
            with ExitStack() as stack:
                # All launchers take the locks in one order.
                for name, file in sorted((name, file) for file, name in enumerate(names)):
                    # Files with the same content share a lock in the hub's cache.
                    is_twin = (key := self.sha256(name) or name) in keys
                    keys.add(key)
                    try:
                        skips = is_twin or self.is_here(name)
                        spool = None if skips else self.reserve(name, progress, stack)
                    except OSError as error:
                        if self._must_cache:
                            raise
                        spool, unsaved = None, error
                    if spool or not self.is_here(name):
                        spools[file] = spool or Spool(self.size(name))
                if unsaved:
                    logger.warning("The next start will fetch again. %s", self.why_unsaved(unsaved))
                yield spools
        except OSError as error:
            raise LaunchError(self.why_unsaved(error)) from error

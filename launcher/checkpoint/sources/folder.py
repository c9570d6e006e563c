"""The interface to a model's files, and its implementation for a local folder."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from launcher.checkpoint.plan import LocalFile, WeightFile
from launcher.tasks.progress import Progress
from server.layers.parameters import Span

# A hub cache lacks a small file that the model has, or does not record whether the model has it.
Gap = Literal["missing", "unknown"]


class Repository:
    """A model's files, by their names relative to `folder`. This base class is a local folder."""

    commit: str | None = None
    is_remote = False
    gaps: Mapping[str, Gap] = {}  # by file name

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def folder(self) -> Path:
        return self._folder

    def names(self) -> list[str]:
        """List the top level. A subfolder's name ends in a slash."""
        with os.scandir(self.folder) as entries:
            return sorted(entry.name + "/" * entry.is_dir() for entry in entries)

    def names_in(self, subfolder: str) -> list[str]:
        """List a subfolder, which need not exist. The names include the subfolder."""
        path = self.folder / subfolder
        return [os.path.join(subfolder, name) for name in os.listdir(path)] if path.is_dir() else []

    def has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def stat(self, name: str) -> WeightFile:
        return stat_file(str(self.folder / name))

    def version(self, name: str) -> object:
        """Return a value that changes when the file does, without reading the file."""
        if self.commit:
            return self.commit
        status = os.stat(self.folder / name)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def head(self, name: str, length: int) -> bytes:
        """Read the first `length` bytes of a file, or all of a shorter file."""
        with open(self.folder / name, "rb") as file:
            return file.read(length)

    def sha256(self, name: str) -> str | None:
        """Return the hub's SHA-256 of a file, which is the name of its blob in the hub cache."""
        path = self.folder / name
        blob = path.is_symlink() and re.search(r"/blobs/([0-9a-f]{64})$", os.readlink(path))
        return blob[1] if blob else None

    # Only a remote repository has work to do in the methods below.

    @property
    def has_files_in_memory(self) -> bool:
        return False

    def peek(self, name: str, start: int, stop: int) -> bytes | None:
        """Read a span of a remote file. Return None if the store ignores range requests."""
        return None

    def fork(self) -> Self:
        """Return a view of the same version, which downloads other spans of the files."""
        return self

    def limit_downloads(self, spans: Mapping[str, Sequence[Span]]) -> None:
        """Download only these spans of each file, and treat a copy that has them as complete."""

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        """Download files into the cache, or into memory if the cache cannot take them."""

    def release(self) -> None:
        """Free the files that `fetch` put in memory."""

    def check_unchanged(self, names: Sequence[str]) -> None:
        """Raise `LaunchError` if the store has replaced any of these files since listing them."""

    def discard(self, name: str) -> bool:
        """Delete the cached copy of a damaged file. Return whether it is gone."""
        return False

    def make_current(self, *, replace: bool) -> None:
        """Record this version for later starts. Without `replace`, keep an existing record."""


def stat_file(path: str) -> LocalFile:
    status = os.stat(path)
    return LocalFile(path, status.st_size, status.st_mtime_ns)

"""The files of a model, by name. A folder has them all; a remote one fetches them on demand."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.checkpoint.plan import WeightFile
from launcher.tasks.progress import Progress


class Repository:
    """A folder on this machine."""

    commit: str | None = None
    is_remote = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def folder(self) -> Path:
        return self._folder

    def names(self) -> list[str]:
        """The top level. The name of a folder ends in a slash."""
        with os.scandir(self.folder) as entries:
            return sorted(entry.name + "/" * entry.is_dir() for entry in entries)

    def has(self, name: str) -> bool:
        return self.is_here(name)

    def is_here(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def stat(self, name: str) -> WeightFile:
        return stat_file(str(self.folder / name))

    def head(self, name: str, length: int) -> bytes:
        """The first bytes of a file; fewer if it is shorter."""
        with open(self.folder / name, "rb") as file:
            return file.read(length)

    def sha256(self, name: str) -> str | None:
        """The hub's record of a file. Its cache links each large file to a blob of that name."""
        path = self.folder / name
        blob = (
            re.search(r"/blobs/([0-9a-f]{64})$", os.readlink(path)) if path.is_symlink() else None
        )
        return blob[1] if blob else None

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        """Download the files. A folder already has them."""

    def discard(self, path: Path) -> bool:
        """Delete a damaged file, if it can be fetched again."""
        return False

    def make_current(self, *, replace: bool, required: bool) -> None:
        """Have later starts use this commit. Without `replace`, an existing choice is kept.

        Unless it is `required`, a cache that cannot be written costs only a warning.
        """


def stat_file(path: str) -> WeightFile:
    status = os.stat(path)
    return WeightFile(path, status.st_size, status.st_mtime_ns)

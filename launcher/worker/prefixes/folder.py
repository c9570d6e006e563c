"""The interface to a store of saved prefixes, and its implementation for a folder."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from launcher.worker.prefixes.catalog import StoredFile


class PrefixStore(Protocol):
    """Every method blocks, and any thread may call it. Other processes use the store meanwhile."""

    def files(self) -> Iterator[StoredFile]: ...

    def read_into(self, path: str, memory: memoryview) -> int:
        """Read as much of a file as fits, and return that size. Raise if there is no such file."""

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        """Create or replace a file, so that no reader sees a part of it."""

    def delete(self, paths: list[str]) -> None: ...


class FolderStore(PrefixStore):
    """Entries reveal prompts, so only their owner can open them or list their folders."""

    def __init__(self, location: str) -> None:
        self._root = Path(location)

    def files(self) -> Iterator[StoredFile]:
        return self._files_in("")

    def _files_in(self, folder: str) -> Iterator[StoredFile]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._files_in(f"{folder}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):  # Another process has deleted it.
                        status = entry.stat()
                        yield StoredFile(folder + entry.name, status.st_size, status.st_mtime)

    def read_into(self, path: str, memory: memoryview) -> int:
        with open(self._root / path, "rb") as file:
            return file.readinto(memory)

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        """Write with no fsync: the checksums find a file that a crash has damaged."""
        for folder in reversed(Path(path).parents):
            (self._root / folder).mkdir(0o700, parents=True, exist_ok=True)
        target = self._root / path
        descriptor, partial = tempfile.mkstemp(prefix="partial-", dir=target.parent)  # mode 0600
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            (self._root / path).unlink(missing_ok=True)
        for folder in {(self._root / path).parent for path in paths} - {self._root}:
            with suppress(OSError):  # It still has files.
                folder.rmdir()

"""Lets the config and tokenizer readers read remote files from memory, with no disk."""

import errno
import os
import posixpath
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from launcher.checkpoint.sources.remote import RemoteRepository


@dataclass(frozen=True)
class RemotePath:
    """A small subset of `Path`. Not a subclass, so no caller can open it as a local file."""

    repository: "RemoteRepository"
    root: str  # for messages
    key: str = ""  # the file's name in the repository

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=posixpath.normpath(posixpath.join("/", self.key, name))[1:])

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> Self:
        return self / ".."

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def exists(self) -> bool:
        return self.repository.has(self.key)

    def read_bytes(self) -> bytes:
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self.repository.read_small_file(self.key)

    def glob(self, pattern: str) -> list[Self]:
        wanted = self / pattern
        keys = self.repository.names_in(wanted.parent.key)
        return [replace(self, key=key) for key in keys if fnmatchcase(key, wanted.key)]

"""Reads the standard Hugging Face cache directly, because importing its library costs 0.3 s."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.checkpoint.sources.cache_files import write_atomically
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.small_files import FORMAT_FILES, select_small_files
from server.files import vocabulary_file

FORMAT_VERSION = 1
_OPTIONAL_FILES = rf"{FORMAT_FILES}|added_tokens\.json"  # a cache without them counts as complete


class HubFile(msgspec.Struct, frozen=True):
    size: int
    blob_id: str
    lfs_sha256: str | None = None

    @property
    def blob(self) -> str:
        """The file's name under `blobs/`."""
        return self.lfs_sha256 or self.blob_id


class _CommitListing(msgspec.Struct):
    """Newer versions of the library write the same format under `trees/`."""

    format_version: int
    files: dict[str, HubFile]


class HubCache:
    """One model's part of the cache."""

    def __init__(self, model: str, root: str | None) -> None:
        self.model = model
        self.root = Path(os.path.abspath(os.path.expanduser(root or _default_root())))
        self.folder = self.root / f"models--{model.replace('/', '--')}"
        self.blobs = self.folder / "blobs"
        self.locks = self.root / ".locks" / self.folder.name

    def is_writable(self) -> bool:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        return os.access(self.folder, os.W_OK)

    def commit_folder(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commit(self, revision: str) -> str | None:
        """Return the commit that a revision named when it was last downloaded."""
        with suppress(OSError, ValueError):
            revision = (self.folder / "refs" / revision).read_text().strip()
        is_commit = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision)
        return revision if is_commit and os.path.isdir(self.commit_folder(revision)) else None

    def save_commit(self, revision: str, commit: str) -> None:
        if self.commit(revision) != commit:
            write_atomically(self.folder / "refs" / revision, commit.encode())

    def listing(self, commit: str) -> dict[str, HubFile] | None:
        """Return all files of a commit, cached or not, if we or the library have recorded them."""
        for writer in ("launch-server", "trees"):
            with suppress(OSError, msgspec.DecodeError):
                content = (self.folder / writer / f"{commit}.json").read_bytes()
                listing = msgspec.json.decode(content, type=_CommitListing)
                if listing.format_version == FORMAT_VERSION:
                    return listing.files
        return None

    def save_listing(self, commit: str, files: dict[str, HubFile]) -> None:
        content = msgspec.json.encode(_CommitListing(FORMAT_VERSION, files))
        write_atomically(self.folder / "launch-server" / f"{commit}.json", content)


class CachedRepository(Repository):
    """The cached files of one commit of a hub model. It makes no request."""

    commit: str

    def __init__(self, cache: HubCache, commit: str) -> None:
        super().__init__(cache.commit_folder(commit))
        self.commit = commit
        self._listing = cache.listing(commit) or {}

    def sha256(self, name: str) -> str | None:
        file = self._listing.get(name)
        return file.lfs_sha256 if file else super().sha256(name)

    def has_small_files(self, pattern: str) -> bool:
        # Without a listing, assume that the small files are cached if the vocabulary is.
        names = self._listing or [vocabulary_file(self.has) or "tokenizer.json"]
        wanted = select_small_files(names, pattern)
        return all(self.has(name) or re.fullmatch(_OPTIONAL_FILES, name) for name in wanted)


def is_offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in {"1", "ON", "YES", "TRUE"}


def _default_root() -> str:
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return os.path.expandvars(root)

"""Reads the standard Hugging Face cache directly, because importing its library costs 0.3 s."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.checkpoint.sources import integrity
from launcher.checkpoint.sources.cache_files import write_atomically
from launcher.checkpoint.sources.folder import Gap, Repository
from launcher.checkpoint.sources.small_files import (
    FORMAT_FILES,
    SMALL_FILE_NAMES,
    select_small_files,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MISSING_ADAPTER = ("adapter_config.json", "missing")  # `resolve` must know of an adapter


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
        self._is_damaged: dict[tuple[int, int, int], bool] = {}  # by inode, size and write time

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

    def is_damaged(self, path: Path, name: str, file: HubFile) -> bool:
        """Check the cached copy of the file called `name`, usually by reading a few samples."""
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if version not in self._is_damaged:
            self._is_damaged[version] = self._find_damage(path, name, file, status.st_size)
            if self._is_damaged[version]:
                logger.warning("%s is damaged, so it must be downloaded again", path)
        return self._is_damaged[version]

    def save_record(self, path: Path, name: str, file: HubFile) -> None:
        """Record samples of a weight file that is known to be good, for `is_damaged`."""
        if name.endswith(integrity.WEIGHT_SUFFIXES):
            record = integrity.record_of(path, name, [(0, file.size)])
            integrity.save_record(self._record_path(file), record)

    def _find_damage(self, path: Path, name: str, file: HubFile, size: int) -> bool:
        # People edit cached configs and templates on purpose, so only these signs count there.
        if size != file.size and (file.lfs_sha256 or not size):
            return True
        if name.endswith(integrity.TEXT_SUFFIXES):
            return integrity.looks_zeroed(path, name, [(0, size)])
        if not (file.lfs_sha256 and name.endswith(integrity.WEIGHT_SUFFIXES)):
            return False
        if record := integrity.load_record(self._record_path(file)):
            if integrity.matches(path, record):
                return False
        elif not integrity.looks_zeroed(path, name, [(0, size)]):
            return False
        with path.open("rb") as opened:  # other programs use this file, so be sure
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.lfs_sha256:
                return True
        self.save_record(path, name, file)
        return False

    def _record_path(self, file: HubFile) -> Path:
        return self.folder / "launch-server" / f"{file.blob}{integrity.RECORD_SUFFIX}"


class CachedRepository(Repository):
    """The cached files of one commit of a hub model. It makes no request."""

    commit: str

    def __init__(self, cache: HubCache, commit: str, small_files: str) -> None:
        super().__init__(cache.commit_folder(commit))
        self.commit, self._cache = commit, cache
        self._listing = cache.listing(commit) or {}
        self.gaps = self._find_gaps(small_files)

    def has(self, name: str) -> bool:
        """Return whether a file is cached and intact."""
        if not super().has(name):
            return False
        path = self.folder / name
        file = self._listing.get(name) or HubFile(path.stat().st_size, "", self.sha256(name))
        return not self._cache.is_damaged(path, name, file)

    def sha256(self, name: str) -> str | None:
        file = self._listing.get(name)
        return file.lfs_sha256 if file else super().sha256(name)

    def _find_gaps(self, pattern: str) -> dict[str, Gap]:
        """Find the small files that the model has or may have, and that cannot be read here."""
        known = {*self._listing} or {*filter(super().has, SMALL_FILE_NAMES)}
        candidates = known
        if not (self._listing or self._is_whole_repository()):
            # The library leaves a marker for each file that it found the hub to lack.
            absent = self._cache.folder / ".no_exist" / self.commit
            candidates = known | {name for name in SMALL_FILE_NAMES if not (absent / name).exists()}
        gaps: dict[str, Gap] = {
            name: "missing" if name in known else "unknown"
            for name in select_small_files(sorted(candidates), pattern)
            if not self.has(name)
        }
        # Weights that need one of the format's files are refused without it, so those are no gaps.
        return {
            name: gap
            for name, gap in gaps.items()
            if not re.fullmatch(FORMAT_FILES, name) or (name, gap) == _MISSING_ADAPTER
        }

    def _is_whole_repository(self) -> bool:
        """Recognize a finished download of all files. No loader asks for .gitattributes."""
        return super().has(".gitattributes") and not any(self._cache.blobs.glob("*.incomplete"))


def is_offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in {"1", "ON", "YES", "TRUE"}


def _default_root() -> str:
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return os.path.expandvars(root)

"""A cache for Triton's compiled kernels that ranks and machines can share safely.

In Triton's own cache, every writer of a key replaces the same files. On a network file system, that
crashes readers, or pairs one writer's binary with another's metadata. Here each writer has its own
folder, `KEY/v1-RANDOM`, and nothing is replaced or deleted.
"""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

_FORMAT = "v1"


class WriteOnceCache:
    """The files of one key. It implements the interface of Triton's `CacheManager`."""

    def __init__(self, key: str) -> None:
        self._entry = Path(knobs.cache.dir, key)
        self._writer_folder = self._entry / f"{_FORMAT}-{uuid.uuid4().hex}"

    def get_file(self, filename: str) -> str | None:
        folders = (self._writer_folder, *self._entry.glob(f"{_FORMAT}-*"))
        paths = (folder / filename for folder in folders)
        return next((str(path) for path in paths if path.exists()), None)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        self._writer_folder.mkdir(parents=True, exist_ok=True)
        partial = self._writer_folder / f"{filename}.partial"
        partial.write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return str(partial.rename(self._writer_folder / filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return one finished writer's files. Paths are relative, so the cache can be moved."""
        for listing in self._entry.glob(f"{_FORMAT}-*/{filename}.group"):
            with suppress(OSError, ValueError):  # unreadable, or left empty by a crash
                paths = [listing.with_name(name) for name in json.loads(listing.read_text())]
                if all(path.exists() for path in paths):
                    return {path.name: str(path) for path in paths}
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.put(json.dumps(list(group)), f"{filename}.group")


def use_write_once_cache() -> None:
    """Install the cache, unless the user has set TRITON_CACHE_MANAGER."""
    knobs.cache.manager_class = knobs.cache.manager_class or _open


def _open(key: str, **debugging: bool) -> Any:
    """Keep Triton's own layout for TRITON_KERNEL_DUMP and TRITON_KERNEL_OVERRIDE."""
    return FileCacheManager(key, **debugging) if debugging else WriteOnceCache(key)

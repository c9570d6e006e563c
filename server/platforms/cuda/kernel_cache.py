"""The cache of compiled kernels, which ranks and machines can share. `launch.py` uses it.

Each variant is one file, `kernels-v1/smARCH/KEY`, that holds a SHA-256 and then a `Binary` in
MessagePack. A file appears whole, and a sound one is not replaced, so readers on a network file
system are safe. A file that is damaged or cannot be read is a miss.
"""

import os
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Struct, msgpack

_FORMAT = "kernels-v1"
_DIGEST_BYTES = sha256().digest_size


class Binary(Struct, frozen=True):
    name: str
    cubin: bytes
    threads: int  # in each block
    shared_bytes: int


class KernelCache:
    """Writes to `folder`. Reads from there, and then from the installation's."""

    def __init__(self, folder: str | None, arch: int) -> None:
        self.arch, own = arch, [Path(folder)] if folder else []
        installed = Path(sys.prefix, "share/launch-server/triton")  # an image has presets' there
        self._readable = [root / _FORMAT / f"sm{arch}" for root in (*own, installed)]
        self._writable = self._readable[0] if own else None

    def get(self, key: str) -> Binary | None:
        return next(filter(None, (_read(folder / key) for folder in self._readable)), None)

    def put(self, key: str, binary: Binary) -> None:
        """Save a binary, unless another process has done so meanwhile. Raise `OSError`."""
        if self._writable is None or _read(self._writable / key):
            return
        content = msgpack.encode(binary)
        self._writable.mkdir(parents=True, exist_ok=True)
        partial = self._writable / f"{key}.{os.urandom(8).hex()}.partial"
        try:
            partial.write_bytes(sha256(content).digest() + content)
            partial.rename(self._writable / key)
        finally:
            partial.unlink(missing_ok=True)


def _read(path: Path) -> Binary | None:
    with suppress(OSError):
        data = path.read_bytes()
        digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if sha256(content).digest() == digest:
            return msgpack.decode(content, type=Binary)
    return None

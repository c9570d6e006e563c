"""`--verify-checksums`: SHA-256 of each weight file, against the hub's record or SHA256SUMS."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.checkpoint.plan import WeightFile
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import Progress
from server.errors import LaunchError

THREADS = 4
_CHUNK_BYTES = 1 << 20
_LINES = (  # as sha256sum writes them, without and with --tag
    re.compile(r"(?P<digest>[0-9a-fA-F]{64})\s+\*?(?P<name>.+)"),
    re.compile(r"SHA256 \((?P<name>.+)\) = (?P<digest>[0-9a-fA-F]{64})"),
)


def read_records(repository: Repository, names: Sequence[str]) -> list[str]:
    listed = _read_sums(repository)
    records = []
    for name in names:
        record = repository.sha256(name) or listed.get(os.path.normpath(name))
        if record is None:
            raise LaunchError(
                f"--verify-checksums has no record of {repository.folder / name}. In a copy "
                f"that you trust, run `sha256sum {name} >> SHA256SUMS`, and put that beside it."
            )
        records.append(record)
    return records


def verify(
    expected: Mapping[WeightFile, str],
    progress: Progress,
    repository: Repository,
    origins: Mapping[WeightFile, str],
) -> None:
    """`origins` has the URL of each file that is a copy of an object."""
    progress.total = progress.done + sum(file.size for file in expected)

    def check(file: WeightFile) -> None:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
        with open(file.path, "rb", buffering=0) as opened:
            while length := opened.readinto(buffer):
                digest.update(buffer[:length])
                progress.advance(length)
        if digest.hexdigest() != expected[file]:
            remedy = f"Delete {os.path.realpath(file.path)} and get it again."
            if file in origins:
                remedy = "Upload it again."
            if repository.discard(Path(file.path)):
                remedy = "It has been deleted, so the next try will download it again."
            raise LaunchError(
                f"{origins.get(file, file.path)} is corrupt: its SHA-256 is {digest.hexdigest()}, "
                f"but the record says {expected[file]}. {remedy}"
            )

    map_threads(check, list(expected), THREADS, progress)


def _read_sums(repository: Repository) -> dict[str, str]:
    if not (path := repository.folder / "SHA256SUMS").exists():
        return {}
    text = path.read_bytes().decode("utf-8-sig", errors="replace")
    matches = (form.fullmatch(line.strip()) for line in text.splitlines() for form in _LINES)
    return {os.path.normpath(match["name"]): match["digest"].lower() for match in matches if match}

"""`--verify-checksums`: compares each weight file's SHA-256 with the hub's or with SHA256SUMS."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import partial

from launcher.checkpoint.plan import LocalFile, WeightFile
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import Progress
from server.errors import LaunchError

THREADS = 4
_READ_BYTES = 1 << 20
_LINE_FORMATS = (  # as sha256sum writes them, without and with --tag
    r"(?P<digest>[0-9a-fA-F]{64})\s+\*?(?P<name>.+)",
    r"SHA256 \((?P<name>.+)\) = (?P<digest>[0-9a-fA-F]{64})",
)


def verify_checksums(
    repository: Repository,
    files: Mapping[str, WeightFile],
    converted: Mapping[LocalFile, str],
    progress: Progress,
) -> None:
    """Check a repository's files, given by name, and converted files, given with their SHA-256."""
    listed = _read_sums(repository)
    expected: list[tuple[WeightFile, str, str | None]] = []  # the file, its SHA-256 and its name
    for name, file in files.items():
        if (sha256 := repository.sha256(name) or listed.get(os.path.normpath(name))) is None:
            raise LaunchError(
                f"--verify-checksums has no record of {repository.folder / name}. In a copy "
                f"that you trust, run `sha256sum {name} >> SHA256SUMS`, and put that beside it."
            )
        expected.append((file, sha256, name))
    expected += [(file, sha256, None) for file, sha256 in converted.items()]
    progress.total = progress.done + sum(file.size for file, _, _ in expected)
    map_threads(partial(_check_file, repository, progress), expected, THREADS, progress)


def _check_file(
    repository: Repository, progress: Progress, expected: tuple[WeightFile, str, str | None]
) -> None:
    file, sha256, name = expected
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with open(file.path, "rb", buffering=0) as opened:
        while length := opened.readinto(buffer):
            digest.update(buffer[:length])
            progress.advance(length)
    if digest.hexdigest() == sha256:
        return
    origin = str(repository.folder / name) if name else file.path
    remedy = f"Delete {os.path.realpath(file.path)} and get it again."
    if name and repository.discard(name):
        remedy = "It has been deleted, so the next try will download it again."
    elif "://" in origin:
        remedy = "Upload it again."
    raise LaunchError(
        f"{origin} is corrupt: its SHA-256 is {digest.hexdigest()}, "
        f"but the record says {sha256}. {remedy}"
    )


def _read_sums(repository: Repository) -> dict[str, str]:
    if not (path := repository.folder / "SHA256SUMS").exists():
        return {}
    lines = path.read_bytes().decode("utf-8-sig", errors="replace").splitlines()
    matches = (re.fullmatch(form, line.strip()) for line in lines for form in _LINE_FORMATS)
    return {os.path.normpath(match["name"]): match["digest"].lower() for match in matches if match}

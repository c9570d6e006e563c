"""Finds --cache-dir, which holds compiled kernels and converted weights."""

import os
from collections.abc import Mapping
from pathlib import Path

from server.errors import LaunchError


def cache_dir(requested: str | None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.path.expanduser(requested or os.path.join(home, "launch-server"))
    if path.startswith("~"):  # The user has no home and no passwd entry.
        return Path(os.environ.get("TMPDIR", "/tmp"), f"launch-server-{os.getuid()}")
    return Path(path).absolute()


def cache_variables(
    requested: str | None, *, compilers: Mapping[str, str], warming: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the variables that point the ranks' compilers at the cache, and any warnings."""
    folder, warnings = cache_dir(requested), []
    # With no compiler to use it, the directory is made only if the user named one.
    if (compilers or requested) and not _is_writable(folder):
        if warming:
            raise LaunchError(f"--warm-cache cannot write to {folder}. Choose another --cache-dir.")
        warnings.append(
            f"Cannot write to the cache directory {folder}, so what it lacks is compiled or "
            "converted at every start. Set --cache-dir to a writable one."
        )
    variables = {name: str(folder / part) for name, part in compilers.items()}
    return {name: value for name, value in variables.items() if name not in os.environ}, warnings


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)

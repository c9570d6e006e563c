"""Turns a path that the user gave into a repository: a folder, a bucket, the hub or its cache."""

import logging
import os
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.hub_cache import CachedRepository, HubCache, is_offline
from launcher.urls import check_url
from server.errors import LaunchError

logger = logging.getLogger(__name__)

GGUF_REMEDY = "GGUF is not supported. Give the safetensors model that it was made from."
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
# The client libraries are slow to import, so a source is imported only when it has to be asked.
# Each module has `open_remote(name, options, revision, small_files) -> Repository`.
_REMOTE_SOURCES = {
    "bucket": "launcher.checkpoint.sources.bucket.repository",
    "hub": "launcher.checkpoint.sources.hub",
}


def open_repository(
    name: str,
    options: CheckpointOptions,
    *,
    revision: str | None = None,
    refresh: bool = False,
    small_files: str,
    is_usable: Callable[[Repository], bool],
    is_complete: Callable[[Repository], bool] = lambda _: True,
) -> Repository:
    """Open a repository, and make the files that match `small_files` readable in its `folder`.

    The hub is asked only with `refresh` or --download-only, or if the cached copy has gaps or
    fails `is_usable` or `is_complete`. A usable copy serves if the hub cannot be reached, but with
    `refresh` or --download-only, an unreachable store is an error.
    """
    options = replace(options, refresh=refresh or options.download_only)
    if "://" in name:
        check_url(name)
        return _open_remote("bucket", name, options, revision, small_files)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        if revision:
            logger.warning("--revision has no effect: %s is a folder", path)
        return Repository(path)
    if os.path.exists(path) or not re.fullmatch(_HUB_NAME, name):
        raise LaunchError(_why_not_a_folder(name, path))

    cache, revision = HubCache(name, options.download_dir), revision or "main"
    commit = None if options.refresh and not is_offline() else cache.commit(revision)
    cached = CachedRepository(cache, commit, small_files) if commit else None
    if cached is None or not is_usable(cached):
        _check_online(cache, revision)
        return _open_remote("hub", name, options, revision, small_files)
    if not is_offline() and (cached.gaps or not is_complete(cached)):
        try:
            return _open_remote("hub", name, options, cached.commit, small_files)
        except LaunchError as error:  # `resolve` refuses the gaps that matter
            logger.warning("The hub cannot say what the cached %s lacks. %s", name, error)
            cached = CachedRepository(cache, cached.commit, small_files)
    logger.info("Using %s at commit %s from the cache; --download-only refreshes it", name, commit)
    return cached


def _open_remote(
    source: str, name: str, options: CheckpointOptions, revision: str | None, small_files: str
) -> Repository:
    module = import_module(_REMOTE_SOURCES[source])
    repository: Repository = module.open_remote(name, options, revision, small_files)
    return repository


def _check_online(cache: HubCache, revision: str) -> None:
    if is_offline():
        raise LaunchError(
            f"{cache.model} is not a folder, {cache.root} has no complete copy of its revision "
            f"{revision!r}, and offline mode is on. Unset HF_HUB_OFFLINE, or fill the cache "
            "with --download-only where there is a network."
        )


def _why_not_a_folder(name: str, path: Path) -> str:
    if os.path.exists(path):
        if path.suffix == ".gguf":
            return f"{path}: {GGUF_REMEDY}"
        return f"{path} is a file. Give the model's folder, such as {path.parent}."
    import difflib

    try:
        neighbours = [entry.name for entry in os.scandir(path.parent) if entry.is_dir()]
    except PermissionError:
        return f"{path} cannot be reached: permission denied. Check the folders above it."
    except OSError:
        neighbours = []
    if nearest := difflib.get_close_matches(path.name, neighbours, n=1):
        return f"The folder {path} does not exist. Did you mean {path.parent / nearest[0]}?"
    return (
        f"The folder {path} does not exist, and {name!r} is not a hub name. "
        "Give a model's folder, or a name of the form owner/model."
    )

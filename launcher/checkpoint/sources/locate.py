"""From what the user typed to a repository: a folder, a bucket, the hub or its cache."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.hub_cache import HubCache, is_offline
from launcher.tasks.progress import Progress
from launcher.urls import check_url
from server.errors import LaunchError
from server.files import VOCABULARY_FILES, vocabulary_file

logger = logging.getLogger(__name__)

GGUF_REMEDY = "GGUF is not supported. Give the safetensors model that it was made from."
TOKENIZER_FILES = (
    r"tokenizer\.json|tokenizer_config\.json|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.json|merges\.txt|tokenizer\.model"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# Only some formats need these.
_LAYOUT_FILES = r"(params|adapter_config|hf_quant_config)\.json|[^/]+\.index\.json"
_TASK_FILES = (  # sentence-transformers'
    r"(modules|config_sentence_transformers|sentence_bert_config)\.json|\d+_\w+/config\.json"
)
MODEL_FILES = rf"config\.json|generation_config\.json|{_LAYOUT_FILES}|{_TASK_FILES}"
_SELDOM_NEEDED = rf"{_LAYOUT_FILES}|added_tokens\.json"  # a cache without them is complete
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


class CachedRepository(Repository):
    """What the cache holds of a hub model."""

    commit: str

    def __init__(self, cache: HubCache, commit: str) -> None:
        super().__init__(cache.snapshot(commit))
        self.commit = commit
        self._listing = cache.listing(commit)

    def sha256(self, name: str) -> str | None:
        file = (self._listing or {}).get(name)
        return file.lfs_sha256 if file else super().sha256(name)

    def has_all(self, pattern: str) -> bool:
        """With no listing on record, a tokenizer is the sign that the small files were fetched."""
        names = self._listing or [vocabulary_file(self.is_here) or "tokenizer.json"]
        wanted = _with_one_vocabulary([name for name in names if re.fullmatch(pattern, name)])
        return all(self.is_here(name) or re.fullmatch(_SELDOM_NEEDED, name) for name in wanted)


def open_repository(
    name: str,
    *,
    revision: str | None,
    download_dir: str | None,
    small_files: str,
    is_usable: Callable[[Repository], bool],
    refresh: bool,
    object_cache_bytes: int,
    must_cache: bool,
) -> Repository:
    """Afterwards the files that match `small_files` can be read from its `folder`.

    The hub is asked only for a refresh, or when the cache lacks one of them or is not usable.
    """
    if "://" in name:
        check_url(name)
        download_dir = download_dir if object_cache_bytes else None
        if refresh and not download_dir:
            raise LaunchError(
                f"--download-only needs a --download-dir to keep {name} in, "
                "and an --object-cache-gb above 0."
            )
        if revision:
            logger.warning("--revision has no effect: %s is in a bucket", name)
        from launcher.checkpoint.sources.bucket.repository import BucketRepository

        bucket = BucketRepository(name, download_dir, object_cache_bytes, must_cache=refresh)
        bucket.read_ahead(bucket.matching(small_files))
        return bucket
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        if revision:
            logger.warning("--revision has no effect: %s is a folder", path)
        return Repository(path)
    if os.path.exists(path) or not re.fullmatch(_HUB_NAME, name):
        raise LaunchError(_why_not_a_folder(name, path))

    cache, revision = HubCache(name, download_dir), revision or "main"
    commit = cache.commit(revision)
    cached = CachedRepository(cache, commit) if commit else None
    if cached and not is_usable(cached):
        cached = None
    if cached is None or (refresh and not is_offline()):
        return _ask_hub(cache, revision, small_files, must_cache=must_cache or refresh)
    if not cached.has_all(small_files):
        try:
            return _ask_hub(cache, cached.commit, small_files, must_cache=True)
        except LaunchError as error:
            logger.warning("The cache may lack some of the small files of %s. %s", name, error)
    logger.info("Using %s at commit %s from the cache; --download-only refreshes it", name, commit)
    return cached


def _ask_hub(cache: HubCache, revision: str, small_files: str, *, must_cache: bool) -> Repository:
    if is_offline():
        raise LaunchError(
            f"{cache.model} is not a folder, {cache.root} has no complete copy of its revision "
            f"{revision!r}, and offline mode is on. Unset HF_HUB_OFFLINE, or fill the cache "
            "with --download-only where there is a network."
        )
    from launcher.checkpoint.sources.hub import HubRepository

    repository = HubRepository(cache, revision, must_cache=must_cache)
    logger.info("Using %s at commit %s from the hub", cache.model, repository.commit)
    names = _with_one_vocabulary(repository.matching(small_files))
    if repository.has_cache:
        repository.fetch(names, Progress())
    else:
        repository.read_ahead(names)
    return repository


def _with_one_vocabulary(names: list[str]) -> list[str]:
    """Many models hold their vocabulary in several forms, and only the best is read."""
    best = vocabulary_file(names.__contains__)
    unused = {name for files in VOCABULARY_FILES if best and best not in files for name in files}
    return [name for name in names if name not in unused]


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

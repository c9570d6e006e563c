"""The `resolve` phase: from the settings to a planned checkpoint, reading no weight."""

import logging
from importlib.util import find_spec
from pathlib import Path

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.configs.compatibility import check_options
from launcher.checkpoint.configs.config import read_config
from launcher.checkpoint.formats.selection import Selection, select_files
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.locate import MODEL_FILES, TOKENIZER_FILES, open_repository
from server.errors import LaunchError
from server.files import vocabulary_file

__all__ = ["Checkpoint", "resolve"]

logger = logging.getLogger(__name__)


def resolve(options: CheckpointOptions) -> Checkpoint:
    """Blocks. A cached hub model costs no request, except under --download-only."""
    if options.load_format == "fastsafetensors" and find_spec("fastsafetensors") is None:
        raise LaunchError(
            "--load-format fastsafetensors needs the package of that name. "
            "Install launch-server[fastsafetensors], or use --load-format auto."
        )
    with as_launch_error():
        repository = _open_model(options)
        selection, config_path = _select(repository, options)
        stored = read_config(
            config_path, options.config_overrides, dummy=selection.format == "dummy"
        )
        if options.is_embedding or stored.model.head == "score" or repository.has("modules.json"):
            from launcher.checkpoint.configs.task import with_task

            stored = with_task(stored, options)
        check_options(options, stored)
        tokenizer_folder = _tokenizer_folder(options) or repository.folder
        if repository.has("adapter_config.json") and not _is_listed_as_adapter(options):
            logger.warning(
                "The LoRA adapter in %s is not applied: give it to --lora-paths", repository.folder
            )
        checkpoint = Checkpoint(options, repository, selection, stored, tokenizer_folder)
    if options.draft_model_path is not None and stored.model.head == "tokens":
        from launcher.checkpoint.draft import resolve_draft

        checkpoint.draft = resolve_draft(checkpoint, resolve)
    return checkpoint


def _is_listed_as_adapter(options: CheckpointOptions) -> bool:
    paths = options.lora.paths.values() if options.lora else ()
    return Path(options.model_path).resolve() in (Path(path).resolve() for path in paths)


def _open_model(options: CheckpointOptions) -> Repository:
    def is_usable(cached: Repository) -> bool:
        try:
            _select(cached, options)
        except LaunchError:
            return False
        return True

    own_tokenizer = options.tokenizer_path in (None, options.model_path)
    return open_repository(
        options.model_path,
        revision=options.revision,
        download_dir=options.download_dir,
        small_files=f"{MODEL_FILES}|{TOKENIZER_FILES}" if own_tokenizer else MODEL_FILES,
        is_usable=is_usable,
        refresh=options.download_only,
        object_cache_bytes=options.object_cache_bytes,
        must_cache=options.must_cache,
    )


def _select(repository: Repository, options: CheckpointOptions) -> tuple[Selection, Path]:
    """The weight files, and the config that goes with them."""
    selection = select_files(repository, options.load_format, options.draft_model_idx)
    names = {"mistral": ["params.json"], "dummy": ["config.json", "params.json"]}
    for name in names.get(selection.format, ["config.json"]):
        if repository.has(name):
            return selection, repository.folder / name
    raise LaunchError(
        f"{repository.folder} has no config.json. Copy it from the model that the weights are of."
    )


def _tokenizer_folder(options: CheckpointOptions) -> Path | None:
    if options.tokenizer_path is None or options.tokenizer_path == options.model_path:
        return None
    try:
        repository = open_repository(
            options.tokenizer_path,
            revision=None,
            download_dir=options.download_dir,
            small_files=rf"config\.json|{TOKENIZER_FILES}",  # whose model_type picks the class
            is_usable=lambda cached: bool(vocabulary_file(cached.has)),
            refresh=options.download_only,
            object_cache_bytes=options.object_cache_bytes,
            must_cache=options.must_cache,
        )
    except LaunchError as error:
        raise LaunchError(f"--tokenizer-path: {error}") from error
    repository.make_current(replace=True, required=options.must_cache)
    return repository.folder

"""The `resolve` phase: turns the options into a snapshot with a load plan, reading no weight."""

import dataclasses
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.configs.compatibility import check_adapter_beside_weights, check_options
from launcher.checkpoint.configs.config import read_config, without_vision
from launcher.checkpoint.draft import check_can_draft, draft_options
from launcher.checkpoint.formats.selection import Selection, select_files, tower_files
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.snapshot import Snapshot, digest_of
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.gaps import check_model_gaps, check_tokenizer_gaps
from launcher.checkpoint.sources.locate import open_repository
from launcher.checkpoint.sources.small_files import (
    MODEL_FILES,
    MULTIMODAL_FILES,
    PREPROCESSOR_FILE_NAMES,
    TOKENIZER_FILES,
    SmallFiles,
)
from launcher.checkpoint.weights import WeightSet
from server.errors import LaunchError
from server.files import vocabulary_file


def resolve(options: CheckpointOptions) -> Snapshot:
    """Find, check and plan a model and its draft. This blocks.

    A hub model that is cached costs no request, except with `refresh` or --download-only.
    """
    if options.load_format == "fastsafetensors" and find_spec("fastsafetensors") is None:
        raise LaunchError(
            "--load-format fastsafetensors needs the package of that name. "
            "Install launch-server[fastsafetensors], or use --load-format auto."
        )
    with as_launch_error():
        served = _resolve_model(options)
    if options.draft_model_path is None or served.config.head != "tokens":
        return served
    try:
        draft = resolve(replace(draft_options(options), refresh=False, pinned_commit=None))
        check_can_draft(served, draft)
    except LaunchError as error:
        raise LaunchError(f"--speculative-draft-model-path: {error}") from error
    return dataclasses.replace(
        served,
        fingerprint=digest_of(served.fingerprint, draft.fingerprint),
        weights=WeightSet(served.weights.checkpoints + draft.weights.checkpoints),
        config_files=served.config_files + draft.config_files + draft.tokenizer_files,
    )


def _resolve_model(options: CheckpointOptions) -> Snapshot:
    tokenizer_path = options.tokenizer_path or options.model_path
    has_tokenizer_path = tokenizer_path != options.model_path
    model_files = MODEL_FILES if options.language_model_only else MULTIMODAL_FILES
    repository = open_repository(
        options.model_path,
        options,
        revision=options.revision if options.refresh else options.pinned_commit or options.revision,
        refresh=options.refresh,
        small_files=model_files if has_tokenizer_path else f"{model_files}|{TOKENIZER_FILES}",
        is_usable=partial(_has_weights_and_config, options),
        is_complete=partial(_has_tower_files, options),
    )
    if options.refresh:  # a reload must find this version, even if the cache names another
        options = replace(options, refresh=False, pinned_commit=repository.commit)
    config_files = [SmallFiles(repository, model_files)]
    selection, config_path = _select(repository, options)
    is_dummy, text_only = selection.format == "dummy", options.language_model_only
    stored = read_config(config_path, options.config_overrides, dummy=is_dummy, text_only=text_only)
    pools = options.is_embedding or options.previous_task is not None
    may_pool = pools or stored.model.head == "score" or repository.has("modules.json")
    if stored.task is not None:  # Like vLLM, read neither the folder's modules nor its template.
        task = replace(stored.task, uses_chat_template=bool(options.chat_template))
        stored, may_pool = replace(stored, task=task), False
    affects_replies = not options.is_draft and selection.format != "dummy"
    if affects_replies:
        check_model_gaps(repository, may_pool=may_pool)
    if may_pool:
        from launcher.checkpoint.configs.task import read_modules, with_task

        modules = read_modules(repository.folder)
        config_files.append(SmallFiles(repository, names=modules.config_names))
        stored = with_task(stored, options, modules)
    if stored.task is not None:  # An embedding model or a reranker takes only text.
        stored = replace(stored, model=without_vision(stored.model), tower_error=None)
    check_options(options, stored)
    if repository.has("adapter_config.json") or "adapter_config.json" in repository.gaps:
        check_adapter_beside_weights(options)

    tokenizer = _open_tokenizer(tokenizer_path, options) if has_tokenizer_path else repository
    if affects_replies:
        check_tokenizer_gaps(tokenizer, options)
    tokenizer_files = [
        SmallFiles(tokenizer, TOKENIZER_FILES),
        SmallFiles(repository, names=["config.json", "generation_config.json"]),
    ]
    if options.chat_template:  # a file, unless it names one of the tokenizer's templates
        template = os.path.abspath(options.chat_template)
        tokenizer_files.append(SmallFiles(Repository(Path("/")), names=[template]))

    checkpoint_class = Checkpoint
    if selection.format in ("pt", "npcache"):
        from launcher.checkpoint.pickled import PickledCheckpoint

        checkpoint_class = PickledCheckpoint
    checkpoint = checkpoint_class(options, repository, selection, stored)
    weight_names = [*selection.names, *(checkpoint.tower.own_files if checkpoint.tower else ())]
    return Snapshot(
        options=options,
        config=checkpoint.plan.config if checkpoint.plan else stored.model,
        task=stored.task,
        commit=repository.commit,
        folder=repository.folder,
        tokenizer_folder=tokenizer.folder,
        has_tokenizer=vocabulary_file(tokenizer.has) is not None,
        fingerprint=digest_of(
            [(name, repository.version(name)) for name in weight_names],
            [files.version for files in (*config_files, *tokenizer_files)],
        ),
        weights=WeightSet([checkpoint]),
        config_files=tuple(config_files),
        tokenizer_files=tuple(tokenizer_files),
    )


def _open_tokenizer(path: str, options: CheckpointOptions) -> Repository:
    try:
        repository = open_repository(
            path,
            options,
            small_files=TOKENIZER_FILES,
            is_usable=lambda cached: vocabulary_file(cached.has) is not None,
        )
    except LaunchError as error:
        raise LaunchError(f"--tokenizer-path: {error}") from error
    repository.make_current(replace=True)
    return repository


def _select(repository: Repository, options: CheckpointOptions) -> tuple[Selection, Path]:
    """Choose the weight files, and the config file that goes with them."""
    selection = select_files(repository, options.load_format, options.draft_model_idx)
    names = {"mistral": ["params.json"], "dummy": ["config.json", "params.json"]}
    for name in names.get(selection.format, ["config.json"]):
        if repository.has(name):
            return selection, repository.folder / name
    raise LaunchError(
        f"{repository.folder} has no config.json. Copy it from the model that these weights "
        "belong to."
    )


def _has_tower_files(options: CheckpointOptions, repository: Repository) -> bool:
    """Return False if a shard that only the vision tower needs has yet to be downloaded."""
    if options.language_model_only or not any(map(repository.has, PREPROCESSOR_FILE_NAMES)):
        return True
    selection, _ = _select(repository, options)
    return all(map(repository.has, tower_files(selection.weight_map)))


def _has_weights_and_config(options: CheckpointOptions, repository: Repository) -> bool:
    try:
        selection, _ = _select(repository, options)
    except LaunchError:
        return False
    return all(map(repository.has, selection.names))

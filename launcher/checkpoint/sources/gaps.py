"""Refuses a hub cache that lacks a file which could change the answers. `resolve` calls this.

A cache has gaps only if the hub could not be asked to fill them.
"""

from collections.abc import Iterable

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.small_files import TASK_FILE_NAMES
from server.errors import LaunchError
from server.files import VOCABULARY_FILES, read_json, vocabulary_file

_SIDE_FILES = ("special_tokens_map.json", "added_tokens.json")


def check_model_gaps(repository: Repository, *, may_pool: bool) -> None:
    # transformers never asks for modules.json, so its caches cannot say whether a model has one.
    # Without it, a model only generates text, and so it cannot give a wrong vector.
    if may_pool or repository.gaps.get("modules.json") == "missing":
        _require(repository, TASK_FILE_NAMES)
    else:
        _require(repository, ["generation_config.json"])


def check_tokenizer_gaps(repository: Repository, options: CheckpointOptions) -> None:
    _require(repository, ["tokenizer.json", "tokenizer_config.json"])
    if vocabulary_file(repository.has) is None:  # an update would keep the old tokenizer
        _require(repository, [name for form in VOCABULARY_FILES for name in form])
    if not options.chat_template:
        _require(repository, [name for name in repository.gaps if name.endswith(".jinja")])
    if repository.gaps.keys() & _SIDE_FILES:
        name = "tokenizer_config.json"
        config = read_json(repository.folder / name) if repository.has(name) else {}
        if config.get("added_tokens_decoder") is None:  # otherwise they are not read
            _require(repository, _SIDE_FILES)


def _require(repository: Repository, names: Iterable[str]) -> None:
    if not (lacking := [name for name in names if name in repository.gaps]):
        return
    remedy = "Run --download-only where the hub can be reached, without HF_HUB_OFFLINE."
    if missing := [name for name in lacking if repository.gaps[name] == "missing"]:
        raise LaunchError(
            f"{repository.folder} lacks the model's {', '.join(missing)}, and the hub cannot be "
            f"asked. {remedy}"
        )
    raise LaunchError(
        f"{repository.folder} does not record whether the model has {', '.join(lacking)}, which "
        f"would change its answers, and the hub cannot be asked. {remedy} If you know that the "
        "folder is complete, give its path in place of the model's name."
    )

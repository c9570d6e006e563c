"""Reads the entries of --models, each of which may have settings of its own, for `Settings`."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.settings import groups
from launcher.urls import check_url
from server.errors import UsageError

# The settings that belong to one model. All others belong to the server or to its ranks.
PER_MODEL = (
    "revision",
    "tokenizer_path",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "allow_special_tokens_in_messages",
    "is_embedding",
    "runner",
    "language_model_only",
    "dtype",
    "context_length",
    "json_model_override_args",
    "rope_scaling",
    "quantization",
    "load_format",
    *groups.AdapterSettings.__annotations__,
    *groups.SpeculationSettings.__annotations__,
)


class ModelEntry(NamedTuple):
    path: str
    settings: dict[str, Any]  # These replace the shared settings. None selects the default.

    @property
    def has_adapters(self) -> bool:
        return bool(self.settings.get("lora_paths") or self.settings.get("enable_lora"))


def normalize(models: object) -> object:
    """Return `models` as a tuple of `NAME=PATH` texts and of dicts with `name` and `path`."""
    if isinstance(models, Mapping):
        return tuple(named_entry(name, entry) for name, entry in models.items())
    if isinstance(models, list | tuple):
        return tuple(_plain(entry) for entry in models)
    return _plain(models)


def listed(models: Any) -> dict[str, ModelEntry]:
    """Return the entries of a normalized `models` by name, and refuse a malformed one."""
    if models is None:
        return {}
    entries: dict[str, ModelEntry] = {}
    for item in models if type(models) is tuple and models else (models,):
        name, entry = _read_mapping(item) if isinstance(item, dict) else _read_text(item)
        if name in entries:
            raise UsageError(f"--models has two models named {name!r}. Rename one.")
        entries[name] = entry
    return entries


def shared_setting_error(key: str) -> UsageError:
    return UsageError(
        f"{key} is not a setting of one model. A model takes path, {', '.join(PER_MODEL)}."
    )


def named_entry(name: object, entry: object) -> object:
    if not isinstance(entry, Mapping):
        return f"{name}={entry or ''}"
    if "name" in entry:
        raise UsageError(f"Model {name!r} is named by its key. Leave out name.")
    return _plain({"name": str(name), **entry})


def _plain(value: object) -> object:
    """Copy a value with only JSON's types, so that /server_info can show it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_text(item: object) -> tuple[str, ModelEntry]:
    name, _, path = item.partition("=") if isinstance(item, str) else ("", "", "")
    if not (name.strip() and path.strip()) or "://" in name:
        if url := re.search(r"\w*://.*", str(item)):
            check_url(url[0])  # The message below must not quote a URL that holds a secret.
        raise UsageError(f"--models takes NAME=PATH for each model, not {item!r}.")
    return name, ModelEntry(path, {})


def _read_mapping(item: dict[str, Any]) -> tuple[str, ModelEntry]:
    settings = dict(item)
    name, path = settings.pop("name", None), settings.pop("path", None)
    if not (isinstance(name, str) and name.strip()):
        raise UsageError("A mapping in a list of models needs a name and a path.")
    for key in settings:
        if key not in PER_MODEL:
            raise UsageError(f"Model {name!r}: {shared_setting_error(key)}")
    if not (isinstance(path, str) and path.strip()):
        raise UsageError(f"Model {name!r} needs a path: a folder, a hub name or a bucket prefix.")
    return name, ModelEntry(path, settings)

"""Reads a checkpoint's small files, and raises errors that name the file and a remedy."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from server.errors import LaunchError

T = TypeVar("T")

_REMEDY = "Correct it, or download it again."

# The sets of files that can define a tokenizer, in order of preference.
VOCABULARY_FILES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))


def vocabulary_file(exists: Callable[[str], bool]) -> str | None:
    """Return the name of the best vocabulary file in a folder. `exists` tests a file name."""
    return next((names[0] for names in VOCABULARY_FILES if all(map(exists, names))), None)


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise LaunchError(f"{path} is not UTF-8 text. Download or save it again.") from error


def text_model_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a multimodal config: `text_config` fills the keys that the top level leaves unset."""
    if not isinstance(text := config.get("text_config"), dict):
        return dict(config)
    top = {key: value for key, value in config.items() if key != "text_config"}
    return top | {key: value for key, value in text.items() if not top.get(key)}


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Not msgspec: configs that Python wrote can contain Infinity and NaN, which it rejects.
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{path} is not valid JSON: {error}. {_REMEDY}") from error
    if not isinstance(content, dict):
        raise LaunchError(f"{path} must hold a JSON object. {_REMEDY}")
    return content


def parse(content: dict[str, Any], kind: type[T], path: Path) -> T:
    """Convert JSON from `path` to `kind`, ignoring unknown keys and treating null as absent."""
    present = {key: value for key, value in content.items() if value is not None}
    try:
        return msgspec.convert(present, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{path} is not as expected: {error}. {_REMEDY}") from error


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LaunchError(
            f"{path} cannot be read: {error.strerror}. Restore the file, or its permissions."
        ) from error
    if content.startswith(b"version https://git-lfs"):
        raise LaunchError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
    return content

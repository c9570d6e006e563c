"""A checkpoint's JSON files, read into typed values."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from server.errors import LaunchError

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(
            f"{path} cannot be read: {error.strerror}. Restore the file, or its permissions."
        ) from error
    except (ValueError, RecursionError) as error:
        raise LaunchError(
            f"{path} is not valid JSON: {error}. Correct it, or download it again."
        ) from error
    if not isinstance(content, dict):
        raise LaunchError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def parse(content: dict[str, Any], kind: type[T], path: Path) -> T:
    """Unknown keys are ignored, and a null is the same as an absent key."""
    given = {key: value for key, value in content.items() if value is not None}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"{path} is not as expected: {error}. Correct it, or download it again."
        ) from error

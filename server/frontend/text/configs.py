"""Reads the keys that we use from the tokenizer's and the model's configs."""

from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from server.files import parse, read_json

_Config = TypeVar("_Config", bound=Struct)


class ModelKeys(Struct):
    """The keys of config.json that select the tokenizer class."""

    model_type: str = ""
    tokenizer_class: str | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    chat_template: str | list[NamedTemplate] | None = None
    tokenizer_class: str | None = None
    legacy: bool | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    split_special_tokens: bool = False


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_optional(path: Path, kind: type[_Config]) -> _Config:
    """Parse a JSON file, treating a missing file as an empty one."""
    return parse(read_optional_json(path), kind, path)

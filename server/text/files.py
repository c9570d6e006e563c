"""The small files that describe a tokenizer, and the parts of them that we use."""

import json
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from server.errors import LaunchError

_Config = TypeVar("_Config", bound=Struct)


class ModelConfig(Struct):
    eos_token_id: int | list[int] | None = None


class GenerationConfig(ModelConfig):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class AddedToken(Struct):
    content: str


class SpecialTokens(Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None

    def by_name(self) -> dict[str, str]:
        tokens = {name: getattr(self, name) for name in SpecialTokens.__struct_fields__}
        return {
            name: token.content if isinstance(token, AddedToken) else token
            for name, token in tokens.items()
            if token is not None
        }


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(SpecialTokens):
    chat_template: str | list[NamedTemplate] | None = None


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LaunchError(
            f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
        ) from error
    except UnicodeDecodeError as error:
        raise LaunchError(f"{path} is not UTF-8 text. Download or save it again.") from error
    if text.startswith("version https://git-lfs"):
        raise LaunchError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
    return text


def read_config(path: Path, kind: type[_Config]) -> _Config:
    """An absent file reads as an empty one."""
    if not path.exists():
        return kind()
    try:
        # Python's own writer emits Infinity and NaN, which only its own reader takes.
        return msgspec.convert(json.loads(read_text(path)), kind)
    except (json.JSONDecodeError, msgspec.ValidationError) as error:
        raise LaunchError(f"{path} is not valid: {error}. Mend it or download it again.") from error

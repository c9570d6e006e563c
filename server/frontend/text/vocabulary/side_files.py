"""Reads the special and added tokens from a vocabulary's side files, as transformers ranks them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, structs
from tokenizers import AddedToken

from server.files import parse, read_json

_STANDARD = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


class StoredToken(Struct, frozen=True):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def as_added(self) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        return AddedToken(**structs.asdict(structs.replace(self, normalized=normalized)))


_Token = str | StoredToken


class _ListedTokens(Struct):
    added_tokens_decoder: dict[int, StoredToken] | None = None
    additional_special_tokens: list[_Token] = []
    extra_special_tokens: list[_Token] | dict[str, _Token] = []


class _NamedTokens(Struct):
    tokens: dict[str, _Token]


class _TokenIds(Struct):
    tokens: dict[str, int]


class SideTokens(NamedTuple):
    added: dict[int, AddedToken]  # by the id that the files give it
    is_complete: bool  # whether `added` replaces the list in tokenizer.json
    named: dict[str, AddedToken]  # eos_token and the like, which a chat template can use
    extra: list[AddedToken]  # special tokens without a name


def read_side_tokens(
    folder: Path,
    config: dict[str, Any],
    defaults: Mapping[str, str],
    symbols: list[AddedToken] | None = None,
) -> SideTokens:
    """Merge the tokens of tokenizer_config.json (`config`) with those of the older side files.

    `defaults` are the class's named tokens. `symbols` come from a SentencePiece model, and apply
    unless the config lists its own special tokens.
    """
    path = folder / "tokenizer_config.json"
    lists = parse(config, _ListedTokens, path)
    named = {name: _special(token) for name, token in defaults.items() if name not in config}
    named |= _named(config, lists, path)
    extra = _unnamed(lists.extra_special_tokens or lists.additional_special_tokens)
    fallback, listed = lists.additional_special_tokens, lists.added_tokens_decoder
    added = {id: token.as_added() for id, token in (listed or {}).items()}
    # transformers reads these two files only if the config has no added_tokens_decoder.
    if listed is None and (path := folder / "special_tokens_map.json").exists():
        lists = parse(content := read_json(path), _ListedTokens, path)
        named |= _named(content, lists, path, special=True)
        extra += _unnamed(lists.extra_special_tokens)
        fallback = lists.additional_special_tokens or fallback
    if listed is None and (path := folder / "added_tokens.json").exists():
        special = {token.content for token in (*named.values(), *extra)}
        for text, id in parse({"tokens": read_json(path)}, _TokenIds, path).tokens.items():
            added[id] = StoredToken(text, special=text in special).as_added()
    # New tokens get their ids in this order.
    named = {name: named[name] for name in (*_STANDARD, *named) if name in named}
    return SideTokens(added, listed is not None, named, extra or symbols or _unnamed(fallback))


def _named(
    content: dict[str, Any], lists: _ListedTokens, path: Path, *, special: bool = False
) -> dict[str, AddedToken]:
    """Read every key that ends in _token, except flags such as add_bos_token."""
    candidates = [key for key in content if key.endswith("_token")]
    names = [*_STANDARD, *(key for key in candidates if isinstance(content[key], str | dict))]
    present = {name: content[name] for name in names if content.get(name) is not None}
    tokens = parse({"tokens": present}, _NamedTokens, path).tokens
    if isinstance(lists.extra_special_tokens, dict):
        tokens |= lists.extra_special_tokens
    return {name: _special(token, special=special) for name, token in tokens.items()}


def _unnamed(tokens: list[_Token] | dict[str, _Token]) -> list[AddedToken]:
    return [_special(token) for token in tokens] if isinstance(tokens, list) else []


def _special(token: _Token, *, special: bool = False) -> AddedToken:
    if isinstance(token, str):
        return StoredToken(token, special=True).as_added()
    return structs.replace(token, special=special or token.special).as_added()

"""Parses tokenizer.json for `load.py`.

Every way to load a tokenizer holds the GIL, so a start waits for all of it. `Tokenizer.from_str`
copies and sorts the whole file before it builds a model. It is quicker to parse a BPE model with
msgspec, and to give the library only the rest of the file.
"""

import re
from contextlib import suppress
from typing import Any, Literal

import msgspec
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

# An older file joins each pair with a space. Splitting those would take the time that is saved.
_MERGES_AS_PAIRS = r'"merges":\s*\[\s*\['
_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


class _Model(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["BPE"]
    vocab: dict[str, int]
    merges: list[tuple[str, str]]
    dropout: float | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    fuse_unk: bool | None = None
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


def parse_tokenizer(source: str) -> Tokenizer:
    if re.search(_MERGES_AS_PAIRS, source):
        with suppress(Exception):  # The library then reads the file, or says what is wrong with it.
            return _parse_bpe(source)
    return Tokenizer.from_str(source)


def _parse_bpe(source: str) -> Tokenizer:
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.pop("added_tokens"), type=list[_AddedToken])
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode({**parts, "model": _EMPTY_MODEL}))
    tokenizer.model = BPE(**_keywords(msgspec.json.decode(parts["model"], type=_Model), "type"))
    # An added token's id depends on the model's vocabulary, so the model must come first.
    tokenizer.add_tokens([AddedToken(**_keywords(token, "id")) for token in added])
    return tokenizer


def _keywords(struct: msgspec.Struct, omitted: str) -> dict[str, Any]:
    fields = msgspec.structs.asdict(struct).items()
    return {name: value for name, value in fields if name != omitted and value is not None}

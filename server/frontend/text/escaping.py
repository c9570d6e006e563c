"""Keeps a special token that someone has spelled in a message from becoming that token.

A random string is put inside each such spelling, where it survives any template. The rendered chat
then goes to a second tokenizer, which looks for special tokens first, and only then takes the
string out. So the spelling is tokenized as ordinary text, together with the text around it.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from server.frontend import limits
from server.frontend.errors import TextError

_WINDOW_CHARS = 2**16  # A search holds the GIL, so it takes a long text in parts.


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, turns: str) -> None:
        """`turns` is a rendered chat. Some vocabularies do not call its markers special."""
        added = backend.get_added_tokens_decoder()
        spellings = {
            text
            for token in added.values()
            if len(text := token.content) > 1
            and (token.special or (text[0] in "<[" and text in turns))
        }
        self._pattern = re.compile(f"(?={_any_of(spellings)})" if spellings else "(?!)")
        self._longest = max(map(len, spellings), default=0)
        # Digits, since no filter changes them. The first never recurs, so it cannot overlap itself.
        self._gap = "9" + "".join(secrets.choice("012345678") for _ in range(15))

        self._backend = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
        steps = [normalizers.Replace(self._gap, ""), backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._backend.pre_tokenizer = backend.pre_tokenizer
        self._backend.add_tokens([_matched_first(token) for token in added.values()])
        self._ids = {self._backend.token_to_id(token.content): at for at, token in added.items()}

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with every string escaped."""
        count = 0

        def escape_text(text: str) -> str:
            nonlocal count
            cuts = []
            for start in range(0, len(text), _WINDOW_CHARS):
                end = start + _WINDOW_CHARS
                found = self._pattern.finditer(text, start, end + self._longest)
                cuts += [match.start() + 1 for match in found if match.start() < end]
                if count + len(cuts) > limits.SPELLED_TOKENS:
                    raise TextError(
                        f"The chat spells more than the limit of {limits.SPELLED_TOKENS:,} special "
                        "tokens."
                    )
            count += len(cuts)
            return self._gap.join(text[start:end] for start, end in pairwise([0, *cuts, None]))

        def walk(value: Any) -> Any:
            if isinstance(value, str):
                return escape_text(value)
            if isinstance(value, Mapping):
                return {escape_text(key): walk(item) for key, item in value.items()}
            return [walk(item) for item in value] if isinstance(value, list | tuple) else value

        return walk(value)

    def is_escaped(self, text: str) -> bool:
        return self._gap in text

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        assert not add_special_tokens  # A template writes its own.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return [self._ids.get(token, token) for token in encoding.ids]


def _matched_first(token: AddedToken) -> AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=False, **edges)


def _any_of(spellings: Iterable[str]) -> str:
    """A pattern in the shape of a trie, so that a thousand spellings cost little more than one."""
    ordered = sorted(spellings)
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    groups = groupby(ordered, key=lambda spelling: spelling[0])
    branches = [re.escape(char) + _any_of(each[1:] for each in group) for char, group in groups]
    return f"(?:{'|'.join(branches)})"

"""Keeps a token's text in a user's message or a tool's result from becoming that token.

A random string, the gap, is inserted into each such text, and survives any template. A second
tokenizer then encodes the rendered chat: it matches special tokens first, and only then removes the
gaps. The escaped text is therefore tokenized as ordinary text, with the text around it.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, groupby, pairwise
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from server.frontend import limits
from server.frontend.errors import TextError

_WINDOW_CHARS = 2**16  # A search holds the GIL, so a long text is searched in windows.


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, sample_chat: str) -> None:
        """Escape special tokens, and the markers in `sample_chat` that are not flagged as such."""
        added = backend.get_added_tokens_decoder()
        # Whitespace is left alone: where it is an added token, that is how the model reads text.
        tokens = [
            token
            for token in added.values()
            if len(token.content) > 1 and not token.content.isspace()
        ]
        self._markers = _spelling_pattern(
            token.content
            for token in tokens
            if token.special or (token.content[0] in "<[" and token.content in sample_chat)
        )
        self._added_tokens = _spelling_pattern(token.content for token in tokens)
        self._longest = max((len(token.content) for token in tokens), default=0)
        # No template filter changes digits. The 9 occurs only once, so two gaps cannot overlap.
        self._gap = "9" + "".join(secrets.choice("012345678") for _ in range(15))

        self._backend = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
        steps = [normalizers.Replace(self._gap, "")]
        steps += [] if backend.normalizer is None else [backend.normalizer]
        self._backend.normalizer = normalizers.Sequence(steps)
        self._backend.pre_tokenizer = backend.pre_tokenizer
        self._backend.add_tokens([_matched_before_normalizing(token) for token in added.values()])
        self._original_ids = {
            self._backend.token_to_id(token.content): id for id, token in added.items()
        }

    def escape(self, values: Any, tool_results: Any) -> tuple[Any, Any]:
        """Copy two JSON values. Escape markers in the first, and every added token in the second.

        A vocabulary may not flag the tags around a result as special, and Qwen's does not.
        """
        match_counter = count(1)
        return (
            self._escape_value(values, self._markers, match_counter),
            self._escape_value(tool_results, self._added_tokens, match_counter),
        )

    def is_escaped(self, text: str) -> bool:
        return self._gap in text

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        assert not add_special_tokens  # A template writes its own BOS.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return [self._original_ids.get(token, token) for token in encoding.ids]

    def _escape_value(
        self, value: Any, pattern: re.Pattern[str], match_counter: Iterator[int]
    ) -> Any:
        if isinstance(value, str):
            return self._escape_text(value, pattern, match_counter)
        if isinstance(value, Mapping):
            return {
                self._escape_text(key, pattern, match_counter): self._escape_value(
                    item, pattern, match_counter
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._escape_value(item, pattern, match_counter) for item in value]
        return value

    def _escape_text(
        self, text: str, pattern: re.Pattern[str], match_counter: Iterator[int]
    ) -> str:
        cuts = []
        for start in range(0, len(text), _WINDOW_CHARS):
            end = start + _WINDOW_CHARS
            for match in pattern.finditer(text, start, end + self._longest):
                if match.start() >= end:
                    break
                if next(match_counter) > limits.SPELLED_TOKENS:
                    limit = f"the limit of {limits.SPELLED_TOKENS:,} special tokens"
                    raise TextError(f"The chat spells more than {limit}.")
                cuts.append(match.start() + 1)
        return self._gap.join(text[start:end] for start, end in pairwise([0, *cuts, None]))


def _matched_before_normalizing(token: AddedToken) -> AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=False, **edges)


def _spelling_pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    distinct = set(spellings)
    return re.compile(f"(?={_trie_pattern(distinct)})" if distinct else "(?!)")


def _trie_pattern(spellings: Iterable[str]) -> str:
    """Build a regex shaped as a trie, so that a thousand spellings cost little more than one."""
    ordered = sorted(spellings)
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    groups = groupby(ordered, key=lambda spelling: spelling[0])
    branches = [re.escape(char) + _trie_pattern(text[1:] for text in rest) for char, rest in groups]
    return f"(?:{'|'.join(branches)})"

"""Converts tokens to text as they arrive, at a constant cost per token."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # /health needs this module, and must not wait for the tokenizer's libraries.
    from server.frontend.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back a character until all its bytes arrive, but replaces an invalid byte at once."""

    def __init__(
        self, tokenizer: "Tokenizer", *, skip_special_tokens: bool, markers: Sequence[str] = ()
    ) -> None:
        """Keep the special tokens in `markers` even when skipping, since a parser needs them."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if markers:
            self._skipped -= set(map(tokenizer.backend.token_to_id, markers))
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def push(self, token_id: int) -> str:
        return "" if token_id in self._skipped else self._decode(self._token_bytes(token_id))

    def flush(self) -> str:
        return self._decode(b"", True)


class StopStringMatcher:
    """Passes text through until a stop string, holding back any suffix that could begin one."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool) -> None:
        self.matched: str | None = None
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in stops}
        self._keep_match = keep_match
        self._held = ""

    def push(self, text: str) -> str:
        """Return the text that is safe to show. Do not call it again once `matched` is set."""
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text
        # The match that ends first wins, so the result does not depend on token boundaries.
        starts = ((text.find(stop), stop) for stop in self._stops)
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.matched = min(found)
            return text[: end if self._keep_match else start]
        for start, char in enumerate(text):
            if char in self._initials:
                tail = text[start:]
                # If any stop string begins with the tail, the next one in sorted order does.
                index = bisect_left(self._stops, tail)
                if index < len(self._stops) and self._stops[index].startswith(tail):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

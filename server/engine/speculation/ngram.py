"""Drafts by prompt lookup: find the last few tokens earlier on, and copy what followed them."""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from server.engine.sequence import Sequence
from server.engine.speculation.core import DecodeLoad
from server.engine.speculation.estimates import HitRate, draft_lengths

# Initial estimates of the hit rate after a match of one token, of two tokens, and so on.
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_MAX_MATCH = len(_PRIORS)


class Lookup:
    """Tracks the longest earlier match for a sequence's suffix, and the latest of that length.

    Tokens are stored as the characters of a string, whose search is fast and needs no index.
    """

    def __init__(self, rates: list[HitRate]) -> None:
        """`rates` are shared by all sequences, and serve as this one's priors."""
        self._rates = [HitRate(rate, memory=32) for rate in rates]
        self._text = ""
        self._length = self._end = 0  # of the match

    def follow(self, tokens: list[int]) -> None:
        """Test the match against each new token, whether or not that token was drafted."""
        text, known = self._text, len(self._text)
        added = [chr(token % (sys.maxunicode + 1)) for token in tokens[known:]]
        self._text = text = text + "".join(added)
        for character in text[known:]:
            if not self._length:
                break
            is_hit = text[self._end] == character
            self._rates[self._length - 1].add(is_hit)
            self._length, self._end = min(self._length + 1, _MAX_MATCH) * is_hit, self._end + 1
        if not self._length and len(text) > known:
            self._search()

    def chances(self, count: int) -> list[float]:
        if not self._length:
            return []
        values = [rate.value for rate in self._rates[self._length - 1 :][:count]]
        return values + values[-1:] * (count - len(values))

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Copy what followed the match, and repeat it if it reaches the end of the sequence."""
        self.follow(tokens)
        after = tokens[self._end : self._end + count] if self._length else []
        return list(islice(cycle(after), count))

    def _search(self) -> None:
        """Search backwards, asking for a longer match after each one that is found."""
        text, stop = self._text, len(self._text) - 1
        while self._length < _MAX_MATCH:
            if (start := text.rfind(text[-self._length - 1 :], 0, stop)) < 0:
                return
            self._length += 1
            self._end = stop = start + self._length


class NgramDrafter:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._rates = [HitRate(prior, memory=256) for prior in _PRIORS]
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def plan(self, load: DecodeLoad) -> list[int]:
        chances, count = [], len(load.sequences)
        for sequence in load.sequences:
            if (lookup := self._lookups.get(sequence)) is None:
                lookup = self._lookups[sequence] = Lookup(self._rates)
            lookup.follow(sequence.tokens)
            chances.append(lookup.chances(min(self._max_tokens, sequence.tokens_left - 1)))
        seconds, per_row = load.cost.estimate(count), load.cost.per_row
        lengths, gain = draft_lengths(
            chances, seconds=seconds, per_token=per_row, spare_rows=load.spare_rows
        )
        return lengths if gain > load.min_gain else [0] * count

    def draft(self, load: DecodeLoad, lengths: list[int]) -> list[list[int]]:
        asked = zip(load.sequences, lengths, strict=True)
        return [self._lookups[seq].guess(seq.tokens, length) for seq, length in asked]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Do nothing: `Lookup.follow` learns from the same tokens."""

    def flush(self) -> None:
        """Do nothing: a lookup uses no pages."""

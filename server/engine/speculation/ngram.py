"""Drafts by lookup: what came after the sequence's last few tokens, when they came before."""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from server.engine.sequence import Sequence
from server.engine.speculation.core import Load
from server.engine.speculation.estimates import Rate, draft_lengths

# How often the next token follows a match of one token, of two, and so on, until it is measured.
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_LONGEST = len(_PRIORS)


class Lookup:
    """The longest match for the end of one sequence, and the latest of that length.

    The tokens are kept as the characters of a string, whose search is quick and needs no index.
    """

    def __init__(self, rates: list[Rate]) -> None:
        """`rates` are those of all sequences."""
        self._rates = [Rate(rate, memory=32) for rate in rates]
        self._text = ""
        self._length = self._end = 0  # of the match

    def follow(self, tokens: list[int]) -> None:
        """Each new token tests the match, whether or not it was drafted."""
        text, known = self._text, len(self._text)
        self._text = text = text + "".join([chr(t % (sys.maxunicode + 1)) for t in tokens[known:]])
        for character in text[known:]:
            if not self._length:
                break
            is_hit = text[self._end] == character
            self._rates[self._length - 1].add(is_hit)
            self._length, self._end = min(self._length + 1, _LONGEST) * is_hit, self._end + 1
        if not self._length and len(text) > known:
            self._search()

    def chances(self, count: int) -> list[float]:
        if not self._length:
            return []
        values = [rate.value for rate in self._rates[self._length - 1 :][:count]]
        return values + values[-1:] * (count - len(values))

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """A match that runs into the sequence's own end repeats."""
        self.follow(tokens)
        after = tokens[self._end : self._end + count] if self._length else []
        return list(islice(cycle(after), count))

    def _search(self) -> None:
        """Backwards, and each find raises the length that the next must have."""
        text, stop = self._text, len(self._text) - 1
        while self._length < _LONGEST:
            if (start := text.rfind(text[-self._length - 1 :], 0, stop)) < 0:
                return
            self._length += 1
            self._end = stop = start + self._length


class NgramDrafter:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._rates = [Rate(prior, memory=256) for prior in _PRIORS]
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def plan(self, load: Load) -> list[int]:
        chances, count = [], len(load.sequences)
        for sequence in load.sequences:
            if (lookup := self._lookups.get(sequence)) is None:
                lookup = self._lookups[sequence] = Lookup(self._rates)
            lookup.follow(sequence.tokens)
            chances.append(lookup.chances(min(self._max_tokens, sequence.tokens_left - 1)))
        seconds, per_row = load.cost.of(count), load.cost.per_row
        lengths, gain = draft_lengths(chances, seconds=seconds, per_token=per_row, rows=load.rows)
        return lengths if gain > load.least_gain else [0] * count

    def draft(self, load: Load, lengths: list[int]) -> list[list[int]]:
        asked = zip(load.sequences, lengths, strict=True)
        return [self._lookups[each].guess(each.tokens, length) for each, length in asked]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """`Lookup.follow` will see the same."""

    def flush(self) -> None:
        """It reads no page."""

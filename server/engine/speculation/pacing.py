"""When a draft model is worth running, and for how many tokens."""

from typing import NamedTuple

from server.engine.speculation.core import Load
from server.engine.speculation.estimates import draft_lengths

_LEAST_GAIN = 1.03  # the estimates are no better than this
_PROBING_SHARE = 0.015  # of the time, for finding out whether drafts have begun to pay
_PROBED_TOKENS = 2
_PREFILL_ROWS = 24  # until measured, so many tokens of a prefill are taken to cost one decode


class Candidate(NamedTuple):
    chance: float  # that a drafted token is right
    most: int  # tokens that it could take
    behind: int  # tokens that the draft model must first catch up on
    horizon: int  # tokens that it is likely still to make


class Pacer:
    def __init__(self, share: float) -> None:
        """`share` is a first guess at the draft model's cost, over the served model's."""
        self._share = share
        self._per_prefilled: float | None = None  # seconds
        self._credit: float | None = None  # seconds that probes may spend; the first is free

    def plan(self, load: Load, candidates: list[Candidate]) -> list[int]:
        seconds, count = load.cost.of(len(candidates)), len(candidates)
        per_prefilled = self._per_prefilled or self._share * load.cost.of(1) / _PREFILL_ROWS
        lengths, gain = self._lengths(load, candidates)
        saved = seconds / count * (1 - 1 / gain)  # by each token
        repays = [each.behind * per_prefilled <= each.horizon * saved for each in candidates]
        if not all(repays):
            pairs = zip(candidates, repays, strict=True)
            lengths, gain = self._lengths(load, [c._replace(most=c.most * r) for c, r in pairs])
        if gain > max(_LEAST_GAIN, load.least_gain):
            return lengths
        lengths = [0] * count
        if able := [(each.behind, index) for index, each in enumerate(candidates) if each.most]:
            behind, index = min(able)
            length = min(_PROBED_TOKENS, candidates[index].most, load.rows)
            price = behind * per_prefilled + length * (self._pass(load, 1) + load.cost.per_row)
            self._credit = price if self._credit is None else self._credit
            self._credit += seconds * _PROBING_SHARE
            if self._credit >= price:
                self._credit, lengths[index] = self._credit - price, length
        return lengths

    def add(self, load: Load, seconds: float, rows: list[int], prefilled: int) -> None:
        """Drafting took that long, for passes of so many single tokens, and a prefill."""
        expected = sum(self._pass(load, count) for count in rows)
        if prefilled:
            each = max(seconds - expected, seconds / 4) / prefilled
            self._per_prefilled = (each + 3 * (self._per_prefilled or each)) / 4
        else:
            self._share *= 1 + (min(seconds / expected, 2) - 1) / 8

    def _pass(self, load: Load, rows: int) -> float:
        return self._share * load.cost.of(rows)

    def _lengths(self, load: Load, candidates: list[Candidate]) -> tuple[list[int], float]:
        """The draft model runs a token once as a guess, and again once it is known."""
        return draft_lengths(
            [[each.chance] * each.most for each in candidates],
            seconds=load.cost.of(len(candidates)),
            per_token=load.cost.per_row * (1 + 2 * self._share),
            per_round=self._pass(load, 0),
            rows=load.rows,
        )

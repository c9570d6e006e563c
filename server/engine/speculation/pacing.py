"""Decides for `ModelDrafter` when the draft model is worth running, and for how many tokens."""

from typing import NamedTuple

from server.engine.speculation.core import DecodeLoad
from server.engine.speculation.estimates import draft_lengths

_MIN_GAIN = 1.03  # the estimates are no more precise than this
_PROBING_SHARE = 0.015  # of the time, spent on probing whether drafts have begun to pay off
_PROBED_TOKENS = 2
_PREFILL_ROWS = 24  # until measured, this many prefill tokens are assumed to cost one decode


class Candidate(NamedTuple):
    chance: float  # that a draft token is right
    max_tokens: int
    behind: int  # tokens that the draft model must first catch up on
    horizon: int  # tokens that the sequence is still likely to generate


class DraftPacer:
    def __init__(self, relative_cost: float) -> None:
        self._relative_cost = relative_cost  # refined by `add`
        self._per_prefilled: float | None = None  # seconds
        self._credit: float | None = None  # seconds that probes may spend; the first is free

    def plan(self, load: DecodeLoad, candidates: list[Candidate]) -> list[int]:
        seconds, count = load.cost.estimate(len(candidates)), len(candidates)
        per_prefilled = self._per_prefilled or self._pass_seconds(load, 1) / _PREFILL_ROWS
        lengths, gain = self._lengths(load, candidates)
        saved_per_token = seconds / count * (1 - 1 / gain)
        worthwhile = [  # catching up must cost less than the rest of the reply saves
            candidate._replace(max_tokens=0)
            if candidate.behind * per_prefilled > candidate.horizon * saved_per_token
            else candidate
            for candidate in candidates
        ]
        if worthwhile != candidates:
            lengths, gain = self._lengths(load, worthwhile)
        if gain > max(_MIN_GAIN, load.min_gain):
            return lengths
        # Drafts do not pay off. Probe now and then with the sequence that is the least behind.
        lengths = [0] * count
        if able := [(c.behind, index) for index, c in enumerate(candidates) if c.max_tokens]:
            behind, index = min(able)
            length = min(_PROBED_TOKENS, candidates[index].max_tokens, load.spare_rows)
            per_token = self._pass_seconds(load, 1) + load.cost.per_row
            price = behind * per_prefilled + length * per_token
            self._credit = price if self._credit is None else self._credit
            self._credit += seconds * _PROBING_SHARE
            if self._credit >= price:
                self._credit, lengths[index] = self._credit - price, length
        return lengths

    def add(self, load: DecodeLoad, seconds: float, rows: list[int], prefilled: int) -> None:
        """Record the time of one draft: passes with these numbers of `rows`, and any prefill."""
        expected = sum(self._pass_seconds(load, count) for count in rows)
        if prefilled:
            per_token = max(seconds - expected, seconds / 4) / prefilled
            self._per_prefilled = (per_token + 3 * (self._per_prefilled or per_token)) / 4
        else:
            self._relative_cost *= 1 + (min(seconds / expected, 2) - 1) / 8

    def _pass_seconds(self, load: DecodeLoad, rows: int) -> float:
        return self._relative_cost * load.cost.estimate(rows)

    def _lengths(self, load: DecodeLoad, candidates: list[Candidate]) -> tuple[list[int], float]:
        """Count each token twice: the draft model runs it as a guess, and again once known."""
        return draft_lengths(
            [[candidate.chance] * candidate.max_tokens for candidate in candidates],
            seconds=load.cost.estimate(len(candidates)),
            per_token=load.cost.per_row * (1 + 2 * self._relative_cost),
            per_round=self._pass_seconds(load, 0),
            spare_rows=load.spare_rows,
        )

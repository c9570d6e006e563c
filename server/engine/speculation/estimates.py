"""Estimates what drafts gain and cost from past steps. Both drafters plan with these."""

from collections.abc import Sequence

_PRIOR_TRIALS = 4  # a prior hit rate counts as this many trials
_FIXED_ROWS = 12  # until it is measured, a step's fixed cost is assumed to equal this many rows
_PRIOR_VARIANCE = 16  # the weight of that assumption, in squared rows
_MAX_DEVIATION = 0.25  # of a step's time; anything more is another process or a page fault


class HitRate:
    """How often a guess was right in about the last `memory` trials."""

    def __init__(self, prior: "HitRate | float", memory: int) -> None:
        self._prior, self._decay = prior, 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, HitRate) else self._prior
        return (self._hits + _PRIOR_TRIALS * prior) / (self._trials + _PRIOR_TRIALS)

    def add(self, is_hit: bool) -> None:
        self._hits = self._hits * self._decay + is_hit
        self._trials = self._trials * self._decay + 1
        if isinstance(self._prior, HitRate):
            self._prior.add(is_hit)


class StepCost:
    """A linear model of a decode step's seconds by its rows, valid near one batch size.

    The slope comes from consecutive steps, which differ in little but their rows.
    """

    def __init__(self, rows: int, seconds: float) -> None:
        self._rows, self._seconds = float(rows), seconds  # moving means
        self._last = rows, seconds
        self._variance = self._covariance = 0.0

    @property
    def per_row(self) -> float:
        prior = self._seconds / (self._rows + _FIXED_ROWS)
        slope = (self._covariance + _PRIOR_VARIANCE * prior) / (self._variance + _PRIOR_VARIANCE)
        return min(max(slope, prior / 20), self._seconds / self._rows)

    def estimate(self, rows: int) -> float:
        return self._seconds + self.per_row * (rows - self._rows)

    def add(self, rows: int, seconds: float) -> None:
        added_rows = rows - self._last[0]
        seconds = min(seconds, 2 * self.estimate(rows))
        expected, bound = self.per_row * added_rows, _MAX_DEVIATION * max(seconds, self._last[1])
        added_seconds = expected + min(max(seconds - self._last[1] - expected, -bound), bound)
        decay = 0.98 if added_rows else 0.998  # without data, drift back to the prior
        self._variance = self._variance * decay + added_rows * added_rows
        self._covariance = self._covariance * decay + added_rows * added_seconds
        self._rows += (rows - self._rows) / 8
        self._seconds += (seconds - self._seconds) / 8
        self._last = rows, seconds


def draft_lengths(
    chances: Sequence[Sequence[float]],
    *,
    seconds: float,
    per_token: float,
    per_round: float = 0.0,
    spare_rows: int,
) -> tuple[list[int], float]:
    """Choose the draft lengths that give most tokens a second. Also return the expected speedup.

    `chances` has a list for each sequence, with the chance that each draft token is right if the
    earlier ones are. Without drafts, the step takes `seconds`. Each draft token adds `per_token`,
    and each token of the longest draft adds `per_round`.
    """
    lengths, tokens, spent = [0] * len(chances), float(len(chances)), seconds
    survival = dict.fromkeys(range(len(chances)), 1.0)  # the chance that a whole draft is right
    for depth in range(max(map(len, chances), default=0)):
        threshold = per_token * tokens / spent
        gains = [(p * chances[i][depth], i) for i, p in survival.items() if depth < len(chances[i])]
        best = sorted(gains, reverse=True)[:spare_rows]
        survival = {index: gain for gain, index in best if gain > threshold}
        gain, cost = sum(survival.values()), per_round + per_token * len(survival)
        if gain * spent <= tokens * cost:
            break
        tokens, spent, spare_rows = tokens + gain, spent + cost, spare_rows - len(survival)
        for index in survival:
            lengths[index] += 1
    return lengths, tokens / spent * seconds / len(chances)

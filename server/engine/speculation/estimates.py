"""What drafting gains and costs, learned from the steps that have run."""

from collections.abc import Sequence

_PRIOR_TRIALS = 4  # the weight of what a rate was expected to be
_FIXED_ROWS = 12  # until measured, a step's fixed cost is taken as that of so many rows
_PRIOR_SPREAD = 16  # the weight of that guess, in squared rows
_LARGEST_SURPRISE = 0.25  # of a step's time; more than that is another process, or a page fault


class Rate:
    """How often a guess has been right of late."""

    def __init__(self, prior: "Rate | float", memory: int) -> None:
        """About the last `memory` trials count."""
        self._prior, self._keep = prior, 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, Rate) else self._prior
        return (self._hits + _PRIOR_TRIALS * prior) / (self._trials + _PRIOR_TRIALS)

    def add(self, is_hit: bool) -> None:
        self._hits = self._hits * self._keep + is_hit
        self._trials = self._trials * self._keep + 1
        if isinstance(self._prior, Rate):
            self._prior.add(is_hit)


class StepCost:
    """The seconds that a decode step takes, as a line in its rows. It holds near one load.

    The slope comes from consecutive steps, which differ in little but their rows.
    """

    def __init__(self, rows: int, seconds: float) -> None:
        self._rows, self._seconds = float(rows), seconds  # moving means
        self._last = rows, seconds
        self._spread = self._covariance = 0.0

    @property
    def per_row(self) -> float:
        prior = self._seconds / (self._rows + _FIXED_ROWS)
        slope = (self._covariance + _PRIOR_SPREAD * prior) / (self._spread + _PRIOR_SPREAD)
        return min(max(slope, prior / 20), self._seconds / self._rows)

    def of(self, rows: int) -> float:
        return self._seconds + self.per_row * (rows - self._rows)

    def add(self, rows: int, seconds: float) -> None:
        more = rows - self._last[0]
        if seconds > (limit := 2 * self.of(rows)):
            seconds = limit
        expected, bound = self.per_row * more, _LARGEST_SURPRISE * max(seconds, self._last[1])
        longer = expected + min(max(seconds - self._last[1] - expected, -bound), bound)
        keep = 0.98 if more else 0.998  # with nothing to learn from, it returns to the guess
        self._spread = self._spread * keep + more * more
        self._covariance = self._covariance * keep + more * longer
        self._rows += (rows - self._rows) / 8
        self._seconds += (seconds - self._seconds) / 8
        self._last = rows, seconds


def draft_lengths(
    chances: Sequence[Sequence[float]],
    *,
    seconds: float,
    per_token: float,
    per_round: float = 0.0,
    rows: int,
) -> tuple[list[int], float]:
    """How many tokens to draft for each, to make most tokens a second; and what that multiplies by.

    `chances` has a list for each sequence: for each token that could be drafted, the chance that
    it is right if those before it are. With no draft, the step takes `seconds`.
    A drafted token adds `per_token`, and each token of the longest draft `per_round`. There is room
    for so many more `rows`.
    """
    lengths, tokens, spent = [0] * len(chances), float(len(chances)), seconds
    reaching = dict.fromkeys(range(len(chances)), 1.0)  # the chance that all so far are right
    for depth in range(max(map(len, chances), default=0)):
        least = per_token * tokens / spent
        gains = [(p * chances[i][depth], i) for i, p in reaching.items() if depth < len(chances[i])]
        reaching = {i: gain for gain, i in sorted(gains, reverse=True)[:rows] if gain > least}
        gain, cost = sum(reaching.values()), per_round + per_token * len(reaching)
        if gain * spent <= tokens * cost:
            break
        tokens, spent, rows = tokens + gain, spent + cost, rows - len(reaching)
        for index in reaching:
            lengths[index] += 1
    return lengths, tokens / spent * seconds / len(chances)

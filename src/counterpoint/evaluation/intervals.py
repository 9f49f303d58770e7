"""95% intervals for a figure, for a paired difference, and for an average of figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Z = statistics.NormalDist().inv_cdf(0.975)
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    """With `high`, absent where there are too few rows to tell."""
    high: float | None
    rows: int

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def within(self, least: float, most: float) -> "Estimate":
        low = least if self.low is None else max(self.low, least)
        return Estimate(self.value, low, most if self.high is None else min(self.high, most), self.rows)


def is_binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def proportion(values: Values) -> Estimate:
    """Wilson's interval, which stays honest at 0 of 10."""
    interval = stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    return Estimate(float(values.mean()), float(interval.low), float(interval.high), len(values))


def paired_proportions(differences: Values) -> Estimate:
    """Bonett and Price's interval, from the rows on which only one of the two is right."""
    count = len(differences)
    gained, lost = ((int((differences == side).sum()) + 1) / (count + 2) for side in (1, -1))
    reach = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / (count + 2))
    return Estimate(float(differences.mean()), gained - lost - reach, gained - lost + reach, count)


def mean(values: Values, weights: Values | None = None) -> Estimate:
    """Student's interval. With weights it is that of a ratio of sums, by the delta method."""
    shares = np.ones_like(values) if weights is None else weights / weights.mean()
    value, count = float(np.average(values, weights=shares)), len(values)
    if count < 2:
        return Estimate(value, None, None, count)
    reach = float(stats.t.ppf(0.975, count - 1) * stats.sem(shares * (values - value)))
    return Estimate(value, value - reach, value + reach, count)


def bounded_mean(values: Values, least: float, most: float) -> Estimate:
    """Rows that are all alike show no spread, so Wilson's share of unseen rows is put at each bound."""
    found = mean(values)
    if len(values) < 2 or not np.allclose(values, values[0]):
        return found.within(least, most)
    value, unseen = found.value, Z**2 / (len(values) + Z**2)
    return Estimate(value, value - unseen * (value - least), value + unseen * (most - value), len(values))


def share(values: Values) -> Estimate:
    """The mean of values from 0 to 1."""
    return proportion(values) if is_binary(values) else bounded_mean(values, 0, 1)


def bootstrapped(value: float, resampled: Sequence[float], rows: int) -> Estimate:
    """Centred on the value, because repeated rows bias a statistic of the whole set."""
    reach = Z * statistics.stdev(resampled)
    return Estimate(value, value - reach, value + reach, rows)


def combined(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """A weighted sum of independent estimates. Each side's reaches add in quadrature."""
    value = sum(weight * own.value for weight, own in terms)
    rows = sum(own.rows for _, own in terms)
    reaches = []
    for weight, own in terms:
        if own.low is None or own.high is None:
            return Estimate(value, None, None, rows)
        reaches.append(sorted([weight * (own.low - own.value), weight * (own.high - own.value)]))
    below, above = (math.hypot(*side) for side in zip(*reaches, strict=True))
    return Estimate(value, value - below, value + above, rows)

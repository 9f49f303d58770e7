"""95% intervals for a figure, for a paired difference, and for an average of figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Z = statistics.NormalDist().inv_cdf(0.975)
# Fewer rows than this all fall on one side by chance more often than once in twenty.
FEW_ROWS = 6
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A figure, its 95% interval, and the number of rows behind it."""

    value: float
    low: float | None
    """With `high`, absent where the rows say nothing of the spread."""
    high: float | None
    rows: int

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def widened(self, factor: float) -> "Estimate":
        """The estimate with each end of its interval that many times as far from the figure."""
        if self.low is None or self.high is None:
            return self
        low, high = (self.value + factor * (end - self.value) for end in (self.low, self.high))
        return Estimate(self.value, low, high, self.rows)

    def within(self, least: float, most: float) -> "Estimate":
        """The estimate with its interval cut to what is possible. With no interval, it spans all of that."""
        if self.low is not None and self.high is not None:
            return Estimate(self.value, max(self.low, least), min(self.high, most), self.rows)
        return Estimate(self.value, least, most, self.rows) if math.isfinite(most - least) else self


def proportion(values: Values) -> Estimate:
    """The share of ones among zeros and ones, with Wilson's interval, which stays honest at 0 of 10."""
    interval = stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    return Estimate(float(values.mean()), float(interval.low), float(interval.high), len(values))


def paired_proportions(differences: Values) -> Estimate:
    """The mean of differences that are -1, 0 or 1, with Bonett and Price's interval."""
    count = len(differences)
    gained = (int((differences == 1).sum()) + 1) / (count + 2)
    lost = (int((differences == -1).sum()) + 1) / (count + 2)
    reach = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / (count + 2))
    centre = gained - lost
    return Estimate(float(differences.mean()), centre - reach, centre + reach, count).within(-1, 1)


def mean(values: Values, weights: Values | None = None) -> Estimate:
    """The mean, with Student's interval. With weights it is that of a ratio of sums, by the delta method."""
    shares = np.ones_like(values) if weights is None else weights / weights.mean()
    value, count = float(np.average(values, weights=shares)), len(values)
    if count < 2:
        return Estimate(value, None, None, count)
    reach = float(stats.t.ppf(0.975, count - 1) * stats.sem(shares * (values - value)))
    return Estimate(value, value - reach, value + reach, count)


def bounded_mean(values: Values, least: float, most: float, weights: Values | None = None) -> Estimate:
    """The mean of values that lie between `least` and `most`, either of which may be infinite."""
    if weights is None and _at_the_ends(values, least, most):
        return _scaled(proportion((values == most).astype(float)), most - least, least)
    ends = (least, most) if math.isfinite(most - least) else (float(values.min()), float(values.max()))
    return _cautious_mean(values, weights, *ends).within(least, most)


def share(values: Values) -> Estimate:
    """The mean of values from 0 to 1."""
    return bounded_mean(values, 0, 1)


def paired_difference(
    ours: Values, theirs: Values, least: float, most: float, weights: Values | None = None
) -> Estimate:
    """The mean of `ours - theirs`, row by row. Both lie between `least` and `most`, which may be infinite."""
    both, widest = np.append(ours, theirs), most - least
    if weights is None and _at_the_ends(both, least, most):
        return _scaled(paired_proportions(np.sign(ours - theirs)), widest, 0)
    reach = widest if math.isfinite(widest) else float(np.ptp(both))
    return _cautious_mean(ours - theirs, weights, -reach, reach).within(-widest, widest)


def bootstrapped(value: float, resampled: Sequence[float], rows: int) -> Estimate:
    """A normal interval from the resamples. It is centred on `value`, as repeated rows bias a statistic."""
    reach = Z * statistics.stdev(resampled)
    if math.isclose(reach, 0, abs_tol=1e-9):
        return Estimate(value, None, None, rows)
    return Estimate(value, value - reach, value + reach, rows)


def combined(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """The sum of independent estimates, each with its weight. Each side's reaches add in quadrature."""
    value = sum(weight * term.value for weight, term in terms)
    rows = sum(term.rows for _, term in terms)
    reaches = []
    for weight, term in terms:
        if term.low is None or term.high is None:
            return Estimate(value, None, None, rows)
        reaches.append(sorted([weight * (term.low - term.value), weight * (term.high - term.value)]))
    below, above = (math.hypot(*side) for side in zip(*reaches, strict=True))
    return Estimate(value, value - below, value + above, rows)


def _at_the_ends(values: Values, least: float, most: float) -> bool:
    return math.isfinite(most - least) and bool(np.isin(values, (least, most)).all())


def _scaled(estimate: Estimate, factor: float, offset: float) -> Estimate:
    assert estimate.low is not None
    assert estimate.high is not None
    value, low, high = (offset + factor * part for part in (estimate.value, estimate.low, estimate.high))
    return Estimate(value, low, high, estimate.rows)


def _cautious_mean(values: Values, weights: Values | None, lowest: float, highest: float) -> Estimate:
    """Student's interval, widened where the rows are too few or too alike to show their spread.

    It then allows for Wilson's share of unseen rows, all at `lowest` or all at `highest`.
    """
    found = mean(values, weights)
    if found.low is None or found.high is None or math.isclose(lowest, highest, abs_tol=1e-9):
        return Estimate(found.value, None, None, found.rows)
    if len(values) >= FEW_ROWS and not np.allclose(values, values[0]):
        return found
    unseen = Z**2 / (len(values) + Z**2)
    low = found.value - unseen * (found.value - lowest)
    high = found.value + unseen * (highest - found.value)
    return Estimate(found.value, min(low, found.low), max(high, found.high), found.rows)

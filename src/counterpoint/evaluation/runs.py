"""One system's run on one data set, and the kinds of figure that are measured on it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation import intervals
from counterpoint.evaluation.config import System
from counterpoint.evaluation.intervals import Estimate, Values

Prediction = dict[str, Any]
RESAMPLES = 50
LEAST_CORPUS = 10


@dataclass(frozen=True)
class Metric:
    """A figure's name in `results.json`, its label in tables, and how to read it."""

    name: str
    label: str
    better: int = 1
    """1 if higher is better, -1 if lower is, and 0 if neither is known to be."""
    fraction: bool = True
    """Whether it is shown as a percentage."""
    diagnostic: bool = False
    """Whether it describes the answers, and does not grade them."""
    bounds: tuple[float, float] | None = None
    """The least and the most that a row can score. A fraction's are 0 and 1 unless given."""

    def limits(self, values: Values) -> tuple[float, float]:
        """The range that an interval must stay in: the bounds, unless `values` break them."""
        least, most = self.bounds or (0, 1 if self.fraction else math.inf)
        return (least, most) if least <= values.min() and values.max() <= most else (-math.inf, math.inf)


@dataclass(frozen=True)
class Mean:
    """A figure that is the mean of the rows' values, which are keyed by the rows' positions."""

    values: Mapping[int, float]
    weights: Mapping[int, float] | None = None

    @property
    def rows(self) -> frozenset[int]:
        """The positions of the rows that have a value."""
        return frozenset(self.values)

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        """The figure over `rows`, which all have a value."""
        values = _pick(self.values, rows)
        return intervals.bounded_mean(values, *metric.limits(values), self._weights(rows))

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        """This figure less the other's, paired over `rows`."""
        assert isinstance(other, Mean)
        ours, theirs = _pick(self.values, rows), _pick(other.values, rows)
        least, most = metric.limits(np.append(ours, theirs))
        return intervals.paired_difference(ours, theirs, least, most, self._weights(rows))

    def _weights(self, rows: Sequence[int]) -> Values | None:
        return _pick(self.weights, rows) if self.weights else None


@dataclass(frozen=True)
class Preference(Mean):
    """A judge's verdicts. Each row is 1 for a win over the baseline, 0.5 for a tie and 0 for a loss."""

    of_baseline: bool = False

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        """Wins and half the ties, as a share. The baseline's is one half by definition."""
        return Estimate(0.5, 0.5, 0.5, len(rows)) if self.of_baseline else self._lead(rows, 0.5)

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        """How far the preference is above one half."""
        return self._lead(rows, 0)

    def _lead(self, rows: Sequence[int], even: float) -> Estimate:
        lead = intervals.paired_proportions(2 * _pick(self.values, rows) - 1)
        assert lead.low is not None
        assert lead.high is not None
        return Estimate(even + lead.value / 2, even + lead.low / 2, even + lead.high / 2, lead.rows)


@dataclass(frozen=True)
class Corpus:
    """A fraction that only a whole set of rows has, such as MAUVE. `statistic` takes the rows' positions."""

    rows: frozenset[int]
    statistic: Callable[[tuple[int, ...]], float]

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        """The figure over `rows`, or `None` if they are too few."""
        found = _bootstrap(self.statistic, rows)
        return found and found.within(0, 1)

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        """This figure less the other's, on the same resamples of `rows`."""
        assert isinstance(other, Corpus)
        found = _bootstrap(lambda sample: self.statistic(sample) - other.statistic(sample), rows)
        return found and found.within(-1, 1)


Column = Mean | Corpus


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that the systems are compared on, with their name in the report and their task."""

    name: str
    task: str
    rows: Sequence[Row]
    prompting: Mapping[str, Any] = field(default_factory=dict)
    """The user's settings for how the rows are put to every system."""


@dataclass(eq=False)
class SystemRun:
    """One system's predictions on one data set. Each measure adds its columns."""

    dataset: Dataset
    system: System
    predictions: Sequence[Prediction]
    """One for each row."""
    file: str
    """Where they are saved, within the output folder."""
    baseline: "SystemRun | None" = None
    control: "SystemRun | None" = None
    """For LGCD: the run of the same rule with no base."""
    columns: dict[Metric, Column] = field(default_factory=dict)
    unparsed: Counter[str] = field(default_factory=Counter)
    """For each measure, how many of an endpoint's replies could not be used."""
    earlier_settings: Mapping[str, Any] | None = None
    """Set if an earlier command made the predictions."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """What sets this run apart from another on the same rows."""
        return self.earlier_settings or {**self.dataset.prompting, **self.system.summary()}

    def answers(self) -> Iterator[tuple[int, Row, Prediction]]:
        """The position, row and prediction of each row that did not fail."""
        for index, (row, prediction) in enumerate(zip(self.dataset.rows, self.predictions, strict=True)):
            if not prediction.get("error"):
                yield index, row, prediction

    def add(self, metric: Metric, values: Mapping[int, float | None]) -> None:
        """Adds a column from the rows' values, by position. `None` leaves a row out."""
        known = {index: float(value) for index, value in values.items() if value is not None}
        if known:
            self.columns[metric] = Mean(known)

    def add_each(self, metric: Metric, score: Callable[[Row, Prediction], float | None]) -> None:
        """Adds a column by calling `score` on each row that did not fail."""
        self.add(metric, {index: score(row, prediction) for index, row, prediction in self.answers()})

    def row_scores(self, index: int) -> dict[str, float]:
        """One row's value of each metric that has one, by the metric's name."""
        return {
            metric.name: column.values[index]
            for metric, column in self.columns.items()
            if isinstance(column, Mean) and index in column.values
        }


def group_by_dataset(runs: Sequence[SystemRun]) -> dict[Dataset, list[SystemRun]]:
    """The runs on each data set, in their order."""
    groups: dict[Dataset, list[SystemRun]] = {}
    for run in runs:
        groups.setdefault(run.dataset, []).append(run)
    return groups


def _pick(values: Mapping[int, float], rows: Sequence[int]) -> Values:
    return np.array([values[row] for row in rows], dtype=float)


def _bootstrap(statistic: Callable[[tuple[int, ...]], float], rows: Sequence[int]) -> Estimate | None:
    if len(rows) < LEAST_CORPUS:
        return None
    samples = np.random.default_rng(0).choice(rows, (RESAMPLES, len(rows))).tolist()
    resampled = [statistic(tuple(sample)) for sample in samples]
    return intervals.bootstrapped(statistic(tuple(rows)), resampled, len(rows))

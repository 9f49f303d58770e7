"""One system's work on one data set, and the figures that are measured on it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation import intervals
from counterpoint.evaluation.config import System
from counterpoint.evaluation.intervals import Estimate

Prediction = dict[str, Any]
RESAMPLES = 50
LEAST_CORPUS = 10


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    better: int = 1
    """1 if higher is better, -1 if lower is, and 0 if neither is known to be."""
    fraction: bool = True
    diagnostic: bool = False
    """It describes the answers, and does not grade them."""


@dataclass(frozen=True)
class Mean:
    """A figure that is the mean of the rows' values, which are keyed by the rows' positions."""

    values: Mapping[int, float]
    weights: Mapping[int, float] | None = None

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        if not (rows := [row for row in rows if row in self.values]):
            return None
        values = _pick(self.values, rows)
        if metric.fraction and values.min() >= 0 and not self.weights:
            return intervals.share(values)
        return intervals.mean(values, _pick(self.weights, rows) if self.weights else None)

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        assert isinstance(other, Mean)
        if not (rows := [row for row in rows if row in self.values and row in other.values]):
            return None
        ours, theirs = _pick(self.values, rows), _pick(other.values, rows)
        if metric.fraction and intervals.is_binary(np.append(ours, theirs)) and not self.weights:
            return intervals.paired_proportions(ours - theirs).within(-1, 1)
        if metric.fraction and not self.weights:
            return intervals.bounded_mean(ours - theirs, -1, 1)
        return intervals.mean(ours - theirs, _pick(self.weights, rows) if self.weights else None)


@dataclass(frozen=True)
class Preference(Mean):
    """Each row is 1 for a win over the baseline, 0.5 for a tie and 0 for a loss."""

    of_baseline: bool = False

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        if not (rows := [row for row in rows if row in self.values]):
            return None
        if self.of_baseline:
            return Estimate(0.5, 0.5, 0.5, len(rows))
        return self._lead(rows, 0.5)

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        rows = [row for row in rows if row in self.values]
        return self._lead(rows, 0) if rows else None

    def _lead(self, rows: Sequence[int], even: float) -> Estimate:
        lead = intervals.paired_proportions(2 * _pick(self.values, rows) - 1).within(-1, 1)
        assert lead.low is not None
        assert lead.high is not None
        return Estimate(even + lead.value / 2, even + lead.low / 2, even + lead.high / 2, lead.rows)


@dataclass(frozen=True)
class Corpus:
    """A fraction that only a whole set of rows has."""

    rows: frozenset[int]
    statistic: Callable[[tuple[int, ...]], float]

    def estimate(self, metric: Metric, rows: Sequence[int]) -> Estimate | None:
        found = _bootstrap(self.statistic, [row for row in rows if row in self.rows])
        return found and found.within(0, 1)

    def difference(self, metric: Metric, other: "Column", rows: Sequence[int]) -> Estimate | None:
        assert isinstance(other, Corpus)
        shared = [row for row in rows if row in self.rows and row in other.rows]
        found = _bootstrap(lambda sample: self.statistic(sample) - other.statistic(sample), shared)
        return found and found.within(-1, 1)


Column = Mean | Corpus


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    task: str
    rows: Sequence[Row]


@dataclass(eq=False)
class Cell:
    dataset: Dataset
    system: System
    predictions: Sequence[Prediction]
    """One for each row."""
    file: str
    """Where they are saved, within the output folder."""
    baseline: "Cell | None" = None
    columns: dict[Metric, Column] = field(default_factory=dict)
    unparsed: Counter[str] = field(default_factory=Counter)
    """For each measure, how many of an endpoint's replies could not be used."""

    def answers(self) -> Iterator[tuple[int, Row, Prediction]]:
        """The rows that did not fail, with their positions."""
        for index, (row, prediction) in enumerate(zip(self.dataset.rows, self.predictions, strict=True)):
            if not prediction.get("error"):
                yield index, row, prediction

    def add(self, metric: Metric, values: Mapping[int, float | None]) -> None:
        if known := {index: float(value) for index, value in values.items() if value is not None}:
            self.columns[metric] = Mean(known)

    def add_each(self, metric: Metric, score: Callable[[Row, Prediction], float | None]) -> None:
        self.add(metric, {index: score(row, prediction) for index, row, prediction in self.answers()})

    def row_scores(self, index: int) -> dict[Metric, float]:
        means = {metric: column for metric, column in self.columns.items() if isinstance(column, Mean)}
        return {metric: column.values[index] for metric, column in means.items() if index in column.values}


def _pick(values: Mapping[int, float], rows: Sequence[int]) -> intervals.Values:
    return np.array([values[row] for row in rows], dtype=float)


def _bootstrap(statistic: Callable[[tuple[int, ...]], float], rows: list[int]) -> Estimate | None:
    if len(rows) < LEAST_CORPUS:
        return None
    samples = np.random.default_rng(0).choice(rows, (RESAMPLES, len(rows))).tolist()
    return intervals.bootstrapped(
        statistic(tuple(rows)), [statistic(tuple(own)) for own in samples], len(rows)
    )
